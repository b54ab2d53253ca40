//! The client: this process's devices, and those of the job's other processes. It also stands for the
//! topology.

use std::cell::Cell;
use std::sync::OnceLock;

use itertools::Itertools;
use millstream::{Device, DeviceChoice, DeviceKind, Error, Result, Settings};
use millstream_cluster::{Cluster, Job, Member};
use millstream_import::STABLEHLO_VERSION;
use parking_lot::Mutex;

use super::abi::{List, Owned};
use super::device::{Local, LogicalDevice, Opener};
use super::memory::Memory;
use super::named::{self, Attributes, NamedValue, Value};
use super::store::{Callbacks, STORE};

pub const PLATFORM: &str = "millstream";
/// If the framework asks, a device passes for the one of these that it would itself have used.
pub const CPU_PLATFORM: &str = "cpu";
const CUDA_PLATFORM: &str = "cuda";
const VERSION: &str = concat!("millstream ", env!("CARGO_PKG_VERSION"));

/// Clients are small and few, and are never freed: buffers and executables may outlive theirs.
pub struct Client {
    pub platform: &'static str,
    pub version: String,
    /// The first of this process's.
    pub device: Device,
    /// By id.
    pub places: Vec<&'static LogicalDevice>,
    pub local_places: Vec<&'static LogicalDevice>,
    pub local_memories: Vec<&'static Memory>,
    pub cluster: &'static Cluster,
    /// Held while a program is given to several devices, so that all get programs in one order.
    pub launching: Mutex<()>,
    /// Of the framework's key-value store.
    loan: Option<usize>,
}

#[repr(C)]
pub struct Create {
    options: List<NamedValue>,
    store: Callbacks,
    client: *const Client,
}

/// The other processes are met only once, so later clients join the same job.
static JOB: OnceLock<Result<Cluster>> = OnceLock::new();

/// # Safety
/// The arguments must be as `PJRT_Client_Create` requires.
pub unsafe fn create(arguments: &mut Create) -> Result<()> {
    // SAFETY: the caller's promise.
    let option = |name| unsafe { named::integers(&arguments.options, name) };
    let number = |name| option(name).first().copied();
    let is_set = |name| number(name) == Some(1);
    let (stands_in, has_cuda) = (is_set("stands_in"), is_set("has_cuda"));
    let (device, own) = local_devices(number("cpu_devices"), option("visible_devices"), has_cuda)?;
    let (process, processes) = (number("node_id").unwrap_or(0), number("num_nodes").unwrap_or(1));
    let has_peers = own.len() > 1 || processes > 1;
    let first_card = own[0].2.card.filter(|_| has_cuda);
    // Meshes are equal only if their devices' kinds are.
    let is_stock_kind = stands_in && device.info().kind == DeviceKind::Cpu;
    let members = own.iter().enumerate().map(|(index, (name, description, local))| Member {
        process,
        index,
        name: name.clone(),
        description: if is_stock_kind { CPU_PLATFORM } else { description }.into(),
        nccl_card: local.card.filter(|_| has_peers && millstream_cluster::has_nccl()),
    });
    let (members, limit) = (members.collect(), device.settings().collective_timeout);
    // SAFETY: the caller's promise. The store is given back when the client closes.
    let loan = (processes > 1).then(|| unsafe { STORE.borrow(&arguments.store) }).transpose()?;
    let cluster = if let Some(loan) = loan {
        let join =
            || Cluster::join(members, Some(Job { process, processes, store: &STORE }), limit);
        JOB.get_or_init(join)
            .as_ref()
            .map_err(Error::clone)
            .inspect_err(|_| STORE.give_back(loan))?
    } else {
        Box::leak(Box::new(Cluster::join(members, None, limit)?))
    };

    let mut locals = own.into_iter().map(|(.., local)| local);
    let places = cluster.members().iter().enumerate().map(|(id, member)| {
        let local = (member.process == process).then(|| locals.next()).flatten();
        // Another process's cards are taken to be like the first of this one's.
        let card = first_card.map(|first| local.as_ref().and_then(|it| it.card).unwrap_or(first));
        let attributes = card.map(cuda_attributes).transpose()?.unwrap_or_default();
        Ok(LogicalDevice::new(id, member.clone(), local, attributes))
    });
    let places = places.collect::<Result<Vec<_>>>()?;
    let (platform, version) = match first_card.map(millstream_cuda::properties).transpose()? {
        // JAX and its libraries look for this word, and for the number after it.
        Some(card) => (CUDA_PLATFORM, format!("{VERSION}\ncuda {}", card.driver)),
        None => (if stands_in { CPU_PLATFORM } else { PLATFORM }, VERSION.into()),
    };
    let local_places = places.iter().copied().filter(|place| place.is_local()).collect_vec();
    let client: &Client = Box::leak(Box::new(Client {
        platform,
        version,
        device,
        places,
        local_memories: local_places.iter().flat_map(|place| place.memories()).copied().collect(),
        local_places,
        cluster,
        launching: Mutex::new(()),
        loan,
    }));
    if client.places.len() > client.local_places.len() {
        *IN_JOB.lock() = Some(client);
    }
    if !is_set("is_quiet") {
        client.announce();
    }
    arguments.client = client;
    LAST_CREATED.set(Some(client));
    Ok(())
}

/// What JAX's own device would say of a card.
fn cuda_attributes(card: usize) -> Result<Attributes> {
    let card = millstream_cuda::properties(card)?;
    let capability = format!("{}.{}", card.architecture.0 / 10, card.architecture.0 % 10);
    Ok(Attributes::new(&[
        ("compute_capability", Value::Text(capability.leak())),
        ("slice_index", Value::Integer(0)),
        ("device_vendor", Value::Text("NVIDIA Corporation")),
        ("core_count", Value::Integer(card.multiprocessors)),
        ("shared_memory_per_block_optin", Value::Integer(card.shared_bytes)),
    ]))
}

/// A device's name, its description, and itself.
type Found = (String, String, Local);

/// The first device, and all of them. The arguments are the framework's own settings, which yield to
/// millstream's.
fn local_devices(
    cpu_devices: Option<usize>,
    visible: Vec<usize>,
    has_cuda: bool,
) -> Result<(Device, Vec<Found>)> {
    let settings = Settings::from_env()?;
    let mut cards = millstream_cluster::cards(&settings);
    cards.retain(|(card, _)| {
        settings.device != DeviceChoice::Auto || visible.is_empty() || visible.contains(card)
    });
    // Unless it uses a card, stock JAX gives a program as many devices as it asks for.
    let wants_several = settings.device == DeviceChoice::Auto && cpu_devices > Some(1);
    cards.retain(|_| has_cuda || !wants_several);
    let first_card = cards.first().map(|&(card, _)| DeviceChoice::Cuda(card));
    let device =
        millstream::default_device_or(first_card.or(wants_several.then_some(DeviceChoice::Cpu)))?;
    let info = device.info();
    let lanes = match info.kind {
        DeviceKind::Cpu => settings.cpu_devices.or(cpu_devices).unwrap_or(1),
        _ => 1,
    };
    if !(1..=millstream_runtime::settings::MAX_DEVICES).contains(&lanes) {
        return Err(Error::Unsupported(format!("{lanes} logical devices")));
    }
    let own_card = cards.iter().find(|(_, it)| it.name == info.name).map(|&(card, _)| card);
    let lanes = (0..lanes).map(|lane| {
        let same = device.clone();
        let open: Opener = Box::new(move || Ok(same.clone()));
        let local = Local::new(open, lane, device.uses_host_memory(), own_card);
        (info.name.clone(), info.description.clone(), local)
    });
    let others = cards.iter().filter(|(card, _)| own_card.is_some_and(|own| own != *card));
    let others = others.map(|(card, info)| {
        let settings = Settings { device: DeviceChoice::Cuda(*card), ..settings.clone() };
        let open: Opener = Box::new(move || millstream::open_device(&settings));
        (info.name.clone(), info.description.clone(), Local::new(open, 0, false, Some(*card)))
    });
    let all = lanes.chain(others).collect();
    Ok((device, all))
}

thread_local! {
    static LAST_CREATED: Cell<Option<&'static Client>> = const { Cell::new(None) };
}

/// The newest client of a job of several processes.
static IN_JOB: Mutex<Option<&'static Client>> = Mutex::new(None);

/// Finishes this process's work, and tells the job's other processes not to wait for more.
pub fn leave_job() {
    if let Some(client) = IN_JOB.lock().take() {
        client.local_places.iter().for_each(|place| place.synchronize());
        client.cluster.leave();
    }
}

impl Client {
    /// The newest client that this thread asked for, perhaps through a framework that keeps it.
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    pub fn last_created() -> Option<&'static Self> {
        LAST_CREATED.get()
    }

    /// Where `self.device` is.
    pub fn place(&self) -> &'static LogicalDevice {
        self.local_places[0]
    }

    fn announce(&self) {
        let among = match (self.local_places.len(), self.places.len()) {
            (1, 1) => String::new(),
            (own, all) if own == all => format!(", {own} devices"),
            (own, all) => format!(", {own} of {all} devices"),
        };
        crate::announce(&self.device, &among);
    }

    /// What tells this set of devices from others.
    pub fn describe(&self) -> Result<Owned<u8>> {
        Ok(self.places.iter().map(|place| &place.label).join(",").into_bytes().into())
    }
}

pub fn close(client: &mut Option<&Client>) -> Result<()> {
    if let Some(client) = client {
        client.places.iter().flat_map(|place| place.memories()).for_each(|memory| memory.close());
        client.loan.iter().for_each(|&loan| STORE.give_back(loan));
    }
    Ok(())
}

#[repr(C)]
pub struct Lookup<'a> {
    client: &'a Client,
    id: i32,
    device: *const LogicalDevice,
}

pub fn find(places: &[&'static LogicalDevice], id: i64) -> Result<&'static LogicalDevice> {
    let place = usize::try_from(id).ok().and_then(|id| places.get(id));
    place.copied().ok_or_else(|| Error::Invalid(format!("there is no device {id}")))
}

pub fn lookup(arguments: &mut Lookup) -> Result<()> {
    arguments.device = find(&arguments.client.places, arguments.id.into())?;
    Ok(())
}

pub fn lookup_local(arguments: &mut Lookup) -> Result<()> {
    let Lookup { client, id, .. } = *arguments;
    let found = client.local_places.iter().find(|place| place.hardware_id() == id as usize);
    arguments.device = *found.ok_or_else(|| Error::Invalid(format!("there is no device {id}")))?;
    Ok(())
}

#[repr(C)]
pub struct DefaultAssignment<'a> {
    client: &'a Client,
    replicas: i32,
    partitions: i32,
    room: usize,
    ids: *mut i32,
}

/// # Safety
/// `ids` must have the room that is stated.
pub unsafe fn default_assignment(arguments: &mut DefaultAssignment) -> Result<()> {
    let DefaultAssignment { client, replicas, partitions, room, ids } = *arguments;
    let count = usize::try_from(i64::from(replicas) * i64::from(partitions)).unwrap_or(usize::MAX);
    let fitting = [&client.local_places, &client.places].into_iter().find(|all| count <= all.len());
    let too_many = || Error::Invalid(format!("there are not {replicas} × {partitions} devices"));
    for (rank, place) in
        fitting.filter(|_| count <= room).ok_or_else(too_many)?[..count].iter().enumerate()
    {
        // SAFETY: the caller's promise.
        unsafe { ids.add(rank).write(place.id as i32) };
    }
    Ok(())
}

/// jaxlib writes programs in the newest version of StableHLO that both sides know.
pub fn plugin_attributes(attributes: &mut List<NamedValue>) -> Result<()> {
    const ATTRIBUTES: &[NamedValue] =
        &[named::list("stablehlo_current_version", &STABLEHLO_VERSION)];
    *attributes = List::of(ATTRIBUTES);
    Ok(())
}
