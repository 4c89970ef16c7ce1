//! A ping-pong on libfabric alone: the least that a provider lets any library spend.

use std::ffi::{CStr, CString, c_char};
use std::mem::zeroed;
use std::ptr::{null, null_mut};
use std::time::{Duration, Instant};

use ofi_mtl::{Config, Endpoint};
use ofi_sys::*;

use crate::Result;
use crate::ping_pong::{self, Wire};

const TAG: u64 = 1;
/// Some providers send only while they are polled, so the last sender polls for this long.
const LINGER: Duration = Duration::from_millis(100);

type Address = [u64; 32];

/// Its objects last until the process ends.
struct Bare {
    endpoint: *mut fid_ep,
    queue: *mut fid_cq,
    table: *mut fid_av,
    peer: fi_addr_t,
}

pub(crate) fn main(trips: Option<u64>) -> Result {
    // ofi-mtl chooses the provider and interface, and exchanges the addresses. It is closed before the run.
    let mut config = Config::from_env()?;
    config.provider.get_or_insert("tcp".into());
    let job = Endpoint::join_with(&config)?;
    let (rank, rails) = (job.rank(), job.setup().rails);
    let (Some((provider, domain)), 2) = (rails.first().and_then(|rail| rail.split_once('@')), job.size())
    else {
        return Err("this needs a provider and exactly two ranks; start it with `ofi-mtl run -n 2`".into());
    };
    let mut bare = Bare::open(provider, domain)?;
    let addresses = job.world().all_gather(&[bare.address()?])?;
    job.close()?;
    bare.connect(&addresses[1 - rank])?;

    ping_pong::run(&mut bare, rank, trips, "bare-latency-8")?;
    let end = Instant::now() + LINGER;
    while rank == 0 && Instant::now() < end {
        bare.poll()?;
        std::thread::sleep(LINGER / 20);
    }
    Ok(())
}

fn check(call: &str, code: impl Into<i64>) -> Result {
    match code.into() {
        0.. => Ok(()),
        code => Err(format!("{call} failed: {}", Library::load()?.describe(-code as i32)).into()),
    }
}

impl Bare {
    fn open(provider: &str, domain: &str) -> Result<Self> {
        let library = Library::load()?;
        let (mut fabric, mut opened) = (null_mut(), null_mut());
        let mut bare = Self { endpoint: null_mut(), queue: null_mut(), table: null_mut(), peer: 0 };
        // SAFETY: an empty `fi_info` has all its attribute structs. Each call's result is checked before
        // it is used, and nothing is freed or closed.
        unsafe {
            let hints = (library.fi_dupinfo)(null()).as_mut().ok_or("out of memory")?;
            (hints.caps, hints.mode) = (FI_TAGGED, FI_CONTEXT | FI_CONTEXT2);
            (*hints.ep_attr).type_ = FI_EP_RDM;
            ((*hints.tx_attr).msg_order, (*hints.rx_attr).msg_order) = (FI_ORDER_SAS, FI_ORDER_SAS);
            let attr = &mut *hints.domain_attr;
            (attr.control_progress, attr.data_progress) = (FI_PROGRESS_MANUAL, FI_PROGRESS_MANUAL);
            attr.threading = FI_THREAD_DOMAIN;
            attr.mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
            (*hints.fabric_attr).prov_name = CString::new(provider)?.into_raw();
            let mut first = null_mut();
            check("fi_getinfo", (library.fi_getinfo)(API_VERSION, null(), null(), 0, hints, &mut first))?;

            let is = |name: *mut c_char, wanted: &str| CStr::from_ptr(name).to_bytes() == wanted.as_bytes();
            let info = std::iter::successors(first.as_ref(), |info| info.next.as_ref())
                .filter(|info| {
                    is((*info.fabric_attr).prov_name, provider) && is((*info.domain_attr).name, domain)
                })
                // ofi-mtl too takes IPv4 where it has the choice.
                .min_by_key(|info| info.addr_format != FI_SOCKADDR_IN)
                .ok_or_else(|| format!("libfabric does not offer {provider}@{domain} with these hints"))?;
            let info = (library.fi_dupinfo)(info).as_mut().ok_or("out of memory")?;

            check("fi_fabric", (library.fi_fabric)(info.fabric_attr, &mut fabric, null_mut()))?;
            check("fi_domain", fi_domain(fabric, info, &mut opened, null_mut()))?;
            let mut attr = fi_av_attr { type_: (*info.domain_attr).av_type, ..zeroed() };
            check("fi_av_open", fi_av_open(opened, &mut attr, &mut bare.table, null_mut()))?;
            let mut attr = fi_cq_attr { format: FI_CQ_FORMAT_TAGGED, ..zeroed() };
            check("fi_cq_open", fi_cq_open(opened, &mut attr, &mut bare.queue, null_mut()))?;
            check("fi_endpoint", fi_endpoint(opened, info, &mut bare.endpoint, null_mut()))?;
            check("fi_ep_bind", fi_ep_bind(bare.endpoint, bare.table.cast(), 0))?;
            check("fi_ep_bind", fi_ep_bind(bare.endpoint, bare.queue.cast(), FI_TRANSMIT | FI_RECV))?;
            check("fi_enable", fi_enable(bare.endpoint))?;
        }
        Ok(bare)
    }

    fn address(&self) -> Result<Address> {
        let (mut address, mut len) = (Address::default(), size_of::<Address>());
        // SAFETY: the endpoint is open, and the buffer as long as is said.
        check("fi_getname", unsafe {
            fi_getname(self.endpoint.cast(), address.as_mut_ptr().cast(), &mut len)
        })?;
        Ok(address)
    }

    fn connect(&mut self, address: &Address) -> Result {
        // SAFETY: the table is open, and the address is from the same provider.
        match unsafe { fi_av_insert(self.table, address.as_ptr().cast(), 1, &mut self.peer, 0, null_mut()) } {
            1 => Ok(()),
            _ => Err("fi_av_insert refused the peer's address".into()),
        }
    }

    /// Whether a receive has completed.
    fn poll(&mut self) -> Result<bool> {
        let mut entry = std::mem::MaybeUninit::<fi_cq_tagged_entry>::uninit();
        // SAFETY: the queue is open, and has this format.
        match unsafe { fi_cq_read(self.queue, entry.as_mut_ptr().cast(), 1) } {
            code if code == -FI_EAGAIN as isize => Ok(false),
            code => check("fi_cq_read", code as i64).map(|()| code > 0),
        }
    }

    /// Repeats a call until the provider has room for it.
    fn insist(&mut self, name: &str, call: impl Fn(&Self) -> isize) -> Result {
        loop {
            match call(self) {
                code if code == -FI_EAGAIN as isize => drop(self.poll()?),
                code => return check(name, code as i64),
            }
        }
    }
}

impl Wire for Bare {
    fn send(&mut self, word: u64) -> Result {
        let (start, len) = ((&raw const word).cast(), size_of_val(&word));
        // SAFETY: the endpoint is open, and the word is copied before the call returns.
        self.insist("fi_tinject", |bare| unsafe { fi_tinject(bare.endpoint, start, len, bare.peer, TAG) })
    }

    fn recv(&mut self) -> Result<u64> {
        let (mut word, mut context) = (0u64, [0usize; 8]);
        let (start, len, context) = ((&raw mut word).cast(), size_of_val(&word), context.as_mut_ptr().cast());
        // SAFETY: the word and the context outlast the receive; after an error the provider is not driven again.
        self.insist("fi_trecv", |bare| unsafe {
            fi_trecv(bare.endpoint, start, len, null_mut(), FI_ADDR_UNSPEC, TAG, 0, context)
        })?;
        while !self.poll()? {}
        Ok(word)
    }
}
