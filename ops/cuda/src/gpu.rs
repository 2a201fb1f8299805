//! One GPU, with everything that the process keeps for it.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::CStr,
    fmt, ptr,
    sync::{Arc, Mutex, OnceLock},
};

use cudarc::driver::sys::{CUcontext, CUdevice, CUstream, CUuuid};

use crate::{
    Error, Result, Stream, blas, context::Current, cudnn, hardware::Hardware, launch::Loaded,
    library, lock, lt, sources::Module,
};

/// What a stream is for. Each GPU has one of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    /// Kernels.
    Compute,
    /// Short kernels that wait for other devices, and must not hold up the others meanwhile.
    Update,
    /// Copies from other GPUs.
    Peer,
    /// NCCL's kernels, which wait for other ranks.
    Collective,
    /// Copies from the host.
    Upload,
    /// Copies to the host.
    Download,
    /// Whatever the host waits for at once: setting and reading state, and timing algorithms.
    Chores,
}

const ROLES: usize = 7;

/// A GPU's primary context, which other libraries in the process share. It stays open to the end.
pub struct Gpu {
    index: usize,
    name: String,
    device: CUdevice,
    capability: u32,
    multiprocessors: usize,
    pub(crate) context: CUcontext,
    streams: [CUstream; ROLES],
    /// Work is captured on a stream of its own, so that the others can be used meanwhile.
    pub(crate) capturing: Mutex<CUstream>,
    pub(crate) modules: Mutex<HashMap<Module, Arc<Mutex<Loaded>>>>,
    pub(crate) blas: OnceLock<Result<blas::Handle>>,
    pub(crate) lt: OnceLock<Option<lt::Handle>>,
    pub(crate) cudnn: OnceLock<Result<cudnn::Handles>>,
}

// SAFETY: the driver's handles may be used from any thread, and the libraries' are behind locks.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

impl Gpu {
    /// How many GPUs this process can see.
    pub fn count() -> Result<usize> {
        library::driver()?;
        Hardware::count()
    }

    /// The GPU of this index, which is opened on the first call.
    pub fn get(index: usize) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<usize, &Gpu>> = Mutex::new(BTreeMap::new());
        let mut open = lock(&OPEN);
        if let Some(gpu) = open.get(&index) {
            return Ok(gpu);
        }
        let has = match Self::count()? {
            count if index < count => None,
            0 => Some("none".into()),
            1 => Some("one: GPU 0".into()),
            count => Some(format!("{count}: GPUs 0 to {}", count - 1)),
        };
        if let Some(has) = has {
            let hidden = library::visible_devices();
            let message = format!("there is no GPU {index} (this machine has {has}{hidden})");
            return Err(Error::unavailable(message));
        }
        let gpu = Self::open(index).map_err(|error| Error {
            message: format!("GPU {index} cannot be used: {error}"),
            ..error
        })?;
        Ok(open.entry(index).or_insert(Box::leak(Box::new(gpu))))
    }

    fn open(index: usize) -> Result<Self> {
        let device = Hardware::get(index)?;
        let capability = device.capability()?;
        library::load_for(capability)?;
        let (mut context, mut name) = (ptr::null_mut(), [0u8; 256]);
        // SAFETY: every pointer is to a local, the name keeps its last zero, and the context is never
        // released.
        let _current = unsafe {
            call!(driver::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device.raw))?;
            call!(driver::cuDevicePrimaryCtxRetain(&mut context, device.raw))?;
            Current::push(context)?
        };
        let (mut lowest, mut highest) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(driver::cuCtxGetStreamPriorityRange(&mut lowest, &mut highest)) }?;
        let stream = |priority| {
            const NON_BLOCKING: u32 = 1;
            let mut stream = ptr::null_mut();
            // SAFETY: the pointer is to a local.
            unsafe {
                call!(driver::cuStreamCreateWithPriority(&mut stream, NON_BLOCKING, priority))
            }
            .map(|()| stream)
        };
        let mut streams = [ptr::null_mut(); ROLES];
        for (role, slot) in streams.iter_mut().enumerate() {
            let is_urgent = [Role::Update as usize, Role::Collective as usize].contains(&role);
            *slot = stream(if is_urgent { highest } else { lowest })?;
        }
        Ok(Self {
            index,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            device: device.raw,
            capability,
            multiprocessors: device.multiprocessors()?,
            context,
            streams,
            capturing: Mutex::new(stream(lowest)?),
            modules: Mutex::default(),
            blas: OnceLock::new(),
            lt: OnceLock::new(),
            cudnn: OnceLock::new(),
        })
    }

    /// Sends the calling thread's calls to this GPU, for as long as the result is kept.
    pub(crate) fn make_current(&self) -> Result<Current> {
        // SAFETY: the context is never released.
        unsafe { Current::push(self.context) }
    }

    /// Its number in this process.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Its model.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What tells it from every other GPU, in any process.
    pub fn uuid(&self) -> Result<[u8; 16]> {
        let mut uuid = CUuuid { bytes: [0; 16] };
        // SAFETY: the pointer is to a local.
        unsafe { call!(driver::cuDeviceGetUuid_v2(&mut uuid, self.device)) }?;
        Ok(bytemuck::cast(uuid.bytes))
    }

    /// Its compute capability, such as 90 for an H100.
    pub fn capability(&self) -> u32 {
        self.capability
    }

    /// How many multiprocessors it has.
    pub fn multiprocessors(&self) -> usize {
        self.multiprocessors
    }

    /// Its free and its total memory, in bytes.
    pub fn memory(&self) -> Result<[usize; 2]> {
        let _current = self.make_current()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(driver::cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| [free, total])
    }

    /// One of its streams.
    pub fn stream(&'static self, role: Role) -> Stream {
        Stream { gpu: self, raw: self.streams[role as usize] }
    }

    /// Waits for all its streams.
    pub fn synchronize(&'static self) -> Result<()> {
        self.streams.iter().try_for_each(|&raw| Stream { gpu: self, raw }.synchronize())
    }

    /// Lets copies between the two go straight from one to the other, and says whether they can.
    /// Where they cannot, the driver takes them through the host.
    pub fn connect(&self, peer: &Self) -> Result<bool> {
        use cudarc::driver::sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as ALREADY;
        let _current = self.make_current()?;
        let mut possible = 0;
        // SAFETY: the pointer is to a local, and both contexts are alive.
        unsafe {
            call!(driver::cuDeviceCanAccessPeer(&mut possible, self.device, peer.device))?;
            let enable = function!(driver::cuCtxEnablePeerAccess(_, _))?;
            Ok(possible != 0 && [0, ALREADY as u32].contains(&enable(peer.context, 0)))
        }
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} ({})", self.index, self.name)
    }
}
