use crate::support::{bash, ofi_mtl};

#[test]
fn help_has_examples_and_the_version_is_the_package_s() {
    for arguments in [
        "--help",
        "run --help",
        "info --help",
        "check --help",
        "bench --help",
        "tag --help",
        "completions --help",
    ] {
        assert!(ofi_mtl(arguments).success().contains("Examples:"), "{arguments}");
    }
    assert_eq!(ofi_mtl("--version").success().trim(), concat!("ofi-mtl ", env!("CARGO_PKG_VERSION")));
}

#[test]
fn bash_completes_an_option() {
    let script = r#"eval "$("$0" completions Bash)"
        function=$(complete -p ofi-mtl | sed 's/.*-F \([^ ]*\).*/\1/')
        COMP_WORDS=(ofi-mtl run --keep) COMP_CWORD=2
        "$function" ofi-mtl --keep run; echo "${COMPREPLY[@]}""#;
    assert_eq!(bash(script).success(), "--keep-going\n");
}
