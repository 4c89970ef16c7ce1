use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Ended, OFI_MTL, bash, finish, limited, ofi_mtl};

fn run(options: &str, script: &str) -> Ended {
    finish(limited(OFI_MTL).arg("run").args(options.split(' ')).args(["--", "bash", "-c", script]))
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// A job of two, whose script must end by itself within a minute.
struct Running {
    launcher: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Running {
    fn start(script: &str) -> Self {
        let mut command = Command::new(OFI_MTL);
        command.args(["run", "-n2", "bash", "-c", script]).stdin(Stdio::null());
        let mut launcher = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        Self { lines: BufReader::new(launcher.stdout.take().unwrap()).lines(), launcher }
    }

    fn line_of_each(&mut self) -> [String; 2] {
        [(); 2].map(|()| self.lines.next().expect("a line").unwrap())
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.launcher), signal).unwrap();
    }

    fn status(mut self) -> Option<i32> {
        self.launcher.wait().unwrap().code()
    }
}

/// Waits until each process is in one of `states`, where `X` is gone.
#[track_caller]
fn await_state(pids: &str, states: &str) {
    assert!(!pids.trim().is_empty());
    let deadline = Instant::now() + Duration::from_secs(20);
    for pid in pids.split_whitespace() {
        loop {
            let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
            if states.contains(stat.rsplit_once(") ").map_or("X", |(_, rest)| &rest[..1])) {
                break;
            }
            assert!(Instant::now() < deadline, "{stat}");
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

#[test]
fn ranks_know_their_place_and_only_the_first_reads_input() {
    let script = r#"echo hello | "$0" run -n 2 -- sh -c 'echo $OFI_MTL_RANK/$OFI_MTL_SIZE $PMI_RANK/$PMI_SIZE $(cat)'"#;
    assert_eq!(sorted(&bash(script).success()), ["0/2 0/2 hello", "1/2 1/2"]);
}

#[test]
fn the_first_rank_reads_a_terminal() {
    let script =
        r#"echo hello | script -qec "'$0' run -n 2 -- sh -c 'read word; echo got \$word'" /dev/null"#;
    assert!(bash(script).success().contains("got hello"));
}

#[test]
fn arguments_stay_text_and_the_command_finds_itself() {
    let words = ["run", "-n1", "printf", "%s|", "$HOME `id`", "-n", "--keep-going", ""];
    assert_eq!(finish(limited(OFI_MTL).args(words)).success(), "$HOME `id`|-n|--keep-going||");
    let script = r#"PATH=/bin; "$0" run -n1 -- ofi-mtl --version; "$0" run -n1 -- sh -c 'ofi-mtl --version'"#;
    assert_eq!(bash(script).success().matches("ofi-mtl ").count(), 2);
}

#[test]
fn lines_stay_whole_and_bytes_exact() {
    let script =
        "r=$OFI_MTL_RANK; for i in 1 2 3; do printf $r; sleep 0.05; printf $r%070000d 0; echo $r; done";
    let output = run("-n3", script).success();
    let expected: Vec<_> = (0..9).map(|line| format!("{0}{0}{1}{0}", line / 3, "0".repeat(70000))).collect();
    assert!(sorted(&output) == expected);

    let unfinished = "if [ $PMI_RANK = 0 ]; then printf tail; else sleep 0.2; echo line; fi";
    assert_eq!(run("-n2", unfinished).success(), "line\ntail");
    bash(r#""$0" run -n 2 -- cat < "$0" | cmp - "$0""#).success();
    bash(r#""$0" run -n 1 -- head -c 3000000 /dev/zero | cmp - <(head -c 3000000 /dev/zero)"#).success();
}

#[test]
fn output_that_cannot_be_written_ends_the_job() {
    bash(r#""$0" run -n 2 -- yes | head -n 1"#).failure(141, "SIGPIPE");
    bash(r#""$0" run -n 1 -- echo lost > /dev/full"#).failure(1, "cannot write the job's output");
}

#[test]
fn the_first_failure_is_named_and_ends_even_a_stubborn_rank() {
    run("-n3", "trap '' TERM; [ $PMI_RANK = 1 ] && exit 7; sleep 100")
        .failure(7, "rank 1 exited with status 7; ended the 2 ranks");
    run("-n2", "[ $PMI_RANK = 1 ] && kill -9 $$; sleep 100").failure(137, "rank 1 was killed by signal 9");
}

#[test]
fn survivors_can_keep_going() {
    let ended = run("-n2 --keep-going", "[ $PMI_RANK = 0 ] && exit 3; sleep 0.8; echo survived");
    assert_eq!(ended.failure(3, "rank 0").stdout, "survived\n");
}

#[test]
fn bad_requests_are_refused() {
    for ranks in ["0", "-1", "4097", "two"] {
        ofi_mtl(&format!("run -n {ranks} -- true")).failure(2, "1 to 4096");
    }
    ofi_mtl("run -n 2 -- no-such-program").failure(1, "cannot start \"no-such-program\"");
    bash(r#"ulimit -n 64; "$0" run -n 100 -- true"#).failure(1, "ulimit -n");
}

#[test]
fn signals_reach_every_rank() {
    let mut job = Running::start(
        "trap 'echo usr1' USR1; trap 'echo term; exit 5' TERM; echo $$; while ((SECONDS < 60)); do sleep 1 & wait; done",
    );
    let ranks = job.line_of_each().join(" ");
    job.signal(Signal::USR1);
    assert_eq!(job.line_of_each(), ["usr1"; 2]);
    job.signal(Signal::TSTP);
    await_state(&format!("{ranks} {}", job.launcher.id()), "T");
    job.signal(Signal::CONT);
    await_state(&ranks, "RS");
    job.signal(Signal::TERM);
    assert_eq!(job.line_of_each(), ["term"; 2]);
    assert_eq!(job.status(), Some(5));
}

#[test]
fn a_reader_that_has_stalled_does_not_hold_up_a_signal() {
    let mut job = Running::start("exec timeout 60 yes");
    job.line_of_each();
    job.signal(Signal::TERM);
    await_state(&job.launcher.id().to_string(), "Z");
    assert_eq!(job.status(), Some(143));
}

#[test]
fn no_descendant_outlives_the_job_or_holds_it_up() {
    let strays =
        run("-n2", "sleep 100 & echo $!; read -r pid < <(setsid sh -c 'echo $$; exec sleep 100'); echo $pid");
    await_state(&strays.success(), "X");
}

#[test]
fn no_descendant_outlives_a_killed_launcher() {
    let mut job = Running::start("sleep 60 & echo $$ $!; wait");
    let pids = job.line_of_each().join(" ");
    job.signal(Signal::KILL);
    assert_eq!(job.status(), None);
    await_state(&pids, "XZ");
}

#[test]
fn ranks_are_pinned_only_when_each_can_have_a_core() {
    let cores = rustix::thread::sched_getaffinity(None).unwrap().count();
    let nproc = "env -u OMP_NUM_THREADS nproc";
    let pinned =
        run(&format!("-n{cores}"), &format!("echo $({nproc}) $(grep Cpus_allowed_list /proc/self/status)"));
    let pinned = pinned.success();
    let mut lines = sorted(&pinned);
    lines.dedup();
    assert!(lines.len() == cores as usize && lines.iter().all(|line| line.starts_with("1 ")), "{pinned}");
    for options in [format!("-n{}", cores + 1), "-n1 --no-pin".to_owned()] {
        assert_eq!(run(&options, nproc).success().lines().next(), Some(&*cores.to_string()));
    }
}

#[test]
fn two_hundred_ranks_meet_at_a_barrier_within_the_usual_limit_on_files() {
    let script = r#"ulimit -n 1024; "$0" run -n 200 -- bash -c '
        for request in "init pmi_version=1" barrier_in; do echo cmd=$request >&$PMI_FD; read -r reply <&$PMI_FD; done
        echo $reply'"#;
    assert_eq!(bash(script).success(), "cmd=barrier_out\n".repeat(200));
}

#[test]
fn a_rank_that_writes_nonsense_to_the_launcher_is_cut_off() {
    for nonsense in ["cat /dev/zero", "yes cmd=get_maxes"] {
        assert_eq!(run("-n1", &format!("{nonsense} >&$PMI_FD; echo cut off")).success(), "cut off\n");
    }
}
