//! The ranks' resident memory, which has to stay flat.

use ofi_mtl::Channel;

use crate::Failure;

#[derive(Default)]
pub(super) struct Memory {
    half_way: Option<f64>,
}

impl Memory {
    /// `done` is the share of the run that is over.
    pub(super) fn note(&mut self, done: f64) -> Result<(), Failure> {
        if done >= 0.5 && self.half_way.is_none() {
            self.half_way = Some(mebibytes("VmRSS:")?);
        }
        Ok(())
    }

    /// Every rank calls this, at the end.
    pub(super) fn describe(&self, world: &Channel) -> Result<String, Failure> {
        let now = mebibytes("VmRSS:")?;
        let mut most = [self.half_way.unwrap_or(now), now, mebibytes("VmHWM:")?];
        world.all_reduce(&mut most, f64::max)?;
        let [half_way, end, peak] = most;
        Ok(format!(
            "resident memory of the largest rank: {half_way:.1} MiB half-way, {end:.1} MiB at the end, \
             {peak:.1} MiB at its peak"
        ))
    }
}

fn mebibytes(field: &str) -> Result<f64, Failure> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    let kibibytes: f64 =
        value.ok_or("/proc/self/status does not give the memory in use; mount /proc")?.parse()?;
    Ok(kibibytes / 1024.0)
}
