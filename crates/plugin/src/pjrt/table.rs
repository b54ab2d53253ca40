//! The table of functions, in the header's order. Those with no body answer UNIMPLEMENTED.

use millstream::{Error, Event};

use super::abi::{Entry, List, Owned, Versioned, entry, hand_over, nothing, text};
use super::buffer::{self, Buffer};
use super::client::{self, Client};
use super::device::LogicalDevice;
use super::executable::{self, Handle};
use super::ffi::context::{self, UserData};
use super::host::{self, Receiver};
use super::memory::Memory;
use super::named::NamedValue;
use super::status::Status;
use super::{event, execute, streams};

#[repr(C)]
struct Table {
    version: Versioned<[i32; 2]>,
    entries: [Entry; 138],
}

#[repr(transparent)]
pub struct Api(Versioned<Table>);

// SAFETY: it never changes, and points only to statics that never do.
unsafe impl Sync for Api {}

pub static API: Api = Api(Versioned::new(
    (&raw const streams::EXTENSION).cast(),
    Table { version: Versioned::new(std::ptr::null(), [0, 115]), entries: ENTRIES },
));

macro_rules! entries {
    ($($name:ident $(($($body:tt)*))?,)*) => { [$(entries!(@one $name $($($body)*)?)),*] };
    (@one $name:ident) => {{
        extern "C" fn unimplemented(_: *mut std::ffi::c_void) -> *mut Status {
            Status::of(Err(Error::Unsupported(concat!("PJRT_", stringify!($name)).into())))
        }
        unimplemented
    }};
    (@one $name:ident $($body:tt)+) => { entry!($($body)+) };
}

const ENTRIES: [Entry; 138] = entries! {
    Error_Destroy(destroy Status),
    Error_Message(query |status: &Status| Ok(text(&status.message))),
    Error_GetCode(query |status: &Status| Ok(status.code)),
    Plugin_Initialize(call nothing),
    Plugin_Attributes(call client::plugin_attributes),
    Event_Destroy(destroy Event),
    Event_IsReady(query |event: &Event| Ok(event.is_ready())),
    Event_Error(query Event::wait),
    Event_Await(query Event::wait),
    Event_OnReady(call event::on_ready),
    Client_Create(call client::create),
    Client_Destroy(call client::close),
    Client_PlatformName(query |client: &Client| Ok(text(client.platform))),
    Client_ProcessIndex(query |client: &Client| Ok(client.cluster.process() as i32)),
    Client_PlatformVersion(query |client: &Client| Ok(text(&client.version))),
    Client_Devices(query |client: &Client| Ok(List::of(&client.places))),
    Client_AddressableDevices(query |client: &Client| Ok(List::of(&client.local_places))),
    Client_LookupDevice(call client::lookup),
    Client_LookupAddressableDevice(call client::lookup_local),
    Client_AddressableMemories(query |client: &Client| Ok(List::of(&client.local_memories))),
    Client_Compile(call executable::compile),
    Client_DefaultDeviceAssignment(call client::default_assignment),
    Client_BufferFromHostBuffer(call buffer::upload),
    DeviceDescription_Id(query |place: &LogicalDevice| Ok(place.id as i32)),
    DeviceDescription_ProcessIndex(query |place: &LogicalDevice| Ok(place.member.process as i32)),
    DeviceDescription_Attributes(query |place: &LogicalDevice| Ok(place.attributes.list())),
    DeviceDescription_Kind(query |place: &LogicalDevice| Ok(text(&place.member.description))),
    DeviceDescription_DebugString(query |place: &LogicalDevice| Ok(text(&place.name))),
    DeviceDescription_ToString(query |place: &LogicalDevice| Ok(text(&place.label))),
    Device_GetDescription(query LogicalDevice::address),
    Device_IsAddressable(query |place: &LogicalDevice| Ok(place.is_local())),
    Device_LocalHardwareId(query |place: &LogicalDevice| Ok(place.hardware_id() as i32)),
    Device_AddressableMemories(query |place: &LogicalDevice| Ok(List::of(place.memories()))),
    Device_DefaultMemory(query |place: &LogicalDevice| Ok(place.default_memory())),
    Device_MemoryStats(statistics LogicalDevice::memory_stats),
    Memory_Id(query Memory::id),
    Memory_Kind(query Memory::name),
    Memory_DebugString(query Memory::name),
    Memory_ToString(query Memory::name),
    Memory_AddressableByDevices(query Memory::devices),
    Executable_Destroy(destroy Handle),
    Executable_Name(query executable::name),
    Executable_NumReplicas(query |this: &Handle| Ok(this.assignment.ranks.replicas)),
    Executable_NumPartitions(query |this: &Handle| Ok(this.assignment.ranks.partitions)),
    Executable_NumOutputs(query |this: &Handle| Ok(this.outputs.len())),
    // The code is in a cache that programs share. Callers abort if this fails.
    Executable_SizeOfGeneratedCodeInBytes(query |_: &Handle| Ok(0i64)),
    Executable_GetCostAnalysis(query executable::cost),
    Executable_OutputMemoryKinds(query executable::output_memory_kinds),
    Executable_OptimizedProgram(call executable::program),
    Executable_Serialize(query executable::serialize),
    LoadedExecutable_Destroy(destroy Handle),
    LoadedExecutable_GetExecutable(query |this: &Handle| Ok(hand_over(this.clone()))),
    LoadedExecutable_AddressableDevices(
        query |this: &Handle| Ok(List::of(&this.assignment.places))
    ),
    LoadedExecutable_Delete(query |this: &Handle| this.delete()),
    LoadedExecutable_IsDeleted(query |this: &Handle| Ok(this.loaded().is_err())),
    LoadedExecutable_Execute(call execute::execute),
    Executable_DeserializeAndLoad(call executable::deserialize),
    LoadedExecutable_Fingerprint,
    Buffer_Destroy(destroy Buffer),
    Buffer_ElementType(query |buffer: &Buffer| Ok(buffer.shape.code)),
    Buffer_Dimensions(query |buffer: &Buffer| Ok(List::of(&buffer.shape.dims))),
    Buffer_UnpaddedDimensions(query |buffer: &Buffer| Ok(List::of(&buffer.shape.dims))),
    Buffer_DynamicDimensionIndices(query |_: &Buffer| Ok(List::<usize>::EMPTY)),
    Buffer_GetMemoryLayout,
    Buffer_OnDeviceSizeInBytes(query |buffer: &Buffer| Ok(buffer.shape.ty.bytes())),
    Buffer_Device(query |buffer: &Buffer| Ok(buffer.memory.place)),
    Buffer_Memory(query |buffer: &Buffer| Ok(buffer.memory)),
    Buffer_Delete(query Buffer::delete),
    Buffer_IsDeleted(query Buffer::is_deleted),
    Buffer_CopyToDevice(call buffer::copy_to_device),
    Buffer_ToHostBuffer(call buffer::download),
    Buffer_IsOnCpu(query |buffer: &Buffer| Ok(buffer.memory.is_on_host())),
    Buffer_ReadyEvent(query Buffer::ready_event),
    Buffer_UnsafePointer(query Buffer::address),
    Buffer_IncreaseExternalReferenceCount(query Buffer::add_ready_view),
    Buffer_DecreaseExternalReferenceCount(query Buffer::remove_view),
    Buffer_OpaqueDeviceMemoryDataPointer(query Buffer::address),
    CopyToDeviceStream_Destroy(destroy Receiver),
    CopyToDeviceStream_AddChunk(call host::add_chunk),
    CopyToDeviceStream_TotalBytes(query |receiver: &Receiver| Ok(receiver.total as i64)),
    CopyToDeviceStream_GranuleSize(query |_: &Receiver| Ok(1i64)),
    CopyToDeviceStream_CurrentBytes(
        query |receiver: &Receiver| Ok(*receiver.received.lock() as i64)
    ),
    TopologyDescription_Create,
    TopologyDescription_Destroy,
    TopologyDescription_PlatformName(query |client: &Client| Ok(text(client.platform))),
    TopologyDescription_PlatformVersion(query |client: &Client| Ok(text(&client.version))),
    TopologyDescription_GetDeviceDescriptions(query |client: &Client| Ok(List::of(&client.places))),
    TopologyDescription_Serialize(query Client::describe),
    TopologyDescription_Attributes(query |_: &Client| Ok(List::<NamedValue>::EMPTY)),
    Compile,
    Executable_OutputElementTypes(query executable::output_types),
    Executable_OutputDimensions(query executable::output_dimensions),
    Buffer_CopyToMemory(call buffer::copy_to_memory),
    Client_CreateViewOfDeviceBuffer(call buffer::view),
    Executable_Fingerprint,
    Client_TopologyDescription(query |client: &Client| Ok(&raw const *client)),
    Executable_GetCompiledMemoryStats(statistics executable::memory_stats),
    Memory_Kind_Id(query |memory: &Memory| Ok(memory.kind as i32)),
    ExecuteContext_Create(call context::create),
    ExecuteContext_Destroy(destroy UserData),
    Buffer_CopyRawToHost,
    AsyncHostToDeviceTransferManager_Destroy,
    AsyncHostToDeviceTransferManager_TransferData,
    Client_CreateBuffersForAsyncHostToDevice,
    AsyncHostToDeviceTransferManager_RetrieveBuffer,
    AsyncHostToDeviceTransferManager_Device,
    AsyncHostToDeviceTransferManager_BufferCount,
    AsyncHostToDeviceTransferManager_BufferSize,
    AsyncHostToDeviceTransferManager_SetBufferError,
    AsyncHostToDeviceTransferManager_AddMetadata,
    Client_DmaMap,
    Client_DmaUnmap,
    Client_CreateUninitializedBuffer,
    // Callers abort if this fails. Collectives notice lost peers by themselves.
    Client_UpdateGlobalProcessInfo(call nothing),
    TopologyDescription_Deserialize,
    Client_CreateAliasBuffer,
    Client_FulfillAliasBuffer,
    LoadedExecutable_GetDeviceAssignment(
        query |this: &Handle| Ok(Owned::from(this.assignment.serialize()))
    ),
    Client_CreateErrorBuffer,
    AsyncHostToDeviceTransferManager_TransferLiteral,
    Buffer_CopyRawToHostFuture,
    Device_PoisonExecution,
    Device_CreateAsyncTrackingEvent,
    AsyncTrackingEvent_Destroy,
    Executable_GetCompileOptions(query executable::options),
    Buffer_DonateWithControlDependency,
    Event_Create,
    Event_Set,
    Device_GetAttributes(query |place: &LogicalDevice| Ok(place.attributes.copy())),
    Client_Load,
    LoadedExecutable_AddressableDeviceLogicalIds(
        query |this: &Handle| Ok(List::of(&this.assignment.logical_ids))
    ),
    Buffer_Bitcast,
    Error_ForEachPayload(query |_: &Status| Ok(())),
    TopologyDescription_Fingerprint,
    Executable_ParameterMemoryKinds(query executable::parameter_memory_kinds),
    Device_ClearMemoryStats,
    TopologyDescription_MakeCanonicalShapeForMemorySpace,
    TopologyDescription_GetMemorySpaceKindIds,
};
