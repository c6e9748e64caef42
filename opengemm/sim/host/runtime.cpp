// A stand-in for the CUDA runtime and driver, linked into each simulated library.
// It only unpacks CUDA's structures, with the toolkit's own headers; runtime.py makes every decision.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

namespace {

// Calls the method of runtime.py's Runtime with this name. A negative answer is a CUDA error code.
int64_t (*python)(const char* method, const int64_t* arguments, int count);
thread_local cudaError_t last_error;

template <class... Arguments>
int64_t ask(const char* method, Arguments... arguments) {
  const int64_t words[] = {(int64_t)arguments..., 0};
  const int64_t answer = python ? python(method, words, sizeof...(arguments)) : -cudaErrorInitializationError;
  if (answer < 0) last_error = cudaError_t(-answer);
  return answer;
}

cudaError_t status(int64_t answer) { return cudaError_t(answer < 0 ? -answer : 0); }
CUresult driver(cudaError_t error) { return CUresult(error); }  // the codes used here are the same in both

template <class T>
cudaError_t give(T* out, int64_t answer) {
  if (answer >= 0) *out = (T)answer;
  return status(answer);
}

template <class T>
cudaError_t constant(T* out, int64_t value) {
  return out ? give(out, value) : cudaErrorInvalidValue;
}

// A kernel or a device variable. Its own address serves as cudaKernel_t and CUfunction.
struct Symbol {
  const void* host;
  const char* name;
  int64_t module;  // 0 is the file's own PTX
  const Symbol* next;
};
const Symbol* symbols;

const Symbol* add_symbol(const void* host, const char* name, int64_t module) {
  return symbols = new Symbol{host, strdup(name), module, symbols};
}

const Symbol& find(const void* handle) {
  static const Symbol unknown{nullptr, "", 0, nullptr};
  for (const Symbol* symbol = symbols; symbol && handle; symbol = symbol->next)
    if (symbol == handle || symbol->host == handle) return *symbol;
  return unknown;
}

int64_t device_fact(const char* name) { return ask("device_fact", name); }
int64_t kernel_fact(const void* kernel, const char* name) {
  return ask("kernel_fact", find(kernel).module, find(kernel).name, name);
}

struct Launch {
  dim3 grid, block;
  size_t shared_bytes;
  dim3 cluster{0, 0, 0};
  bool overlaps = false, cooperative = false;

  // The runtime's and the driver's attributes have the same ids and layout.
  void read(const cudaLaunchAttribute* attributes, unsigned count) {
    for (const cudaLaunchAttribute* attribute = attributes; attribute < attributes + count; ++attribute) {
      const cudaLaunchAttributeValue& value = attribute->val;
      if (attribute->id == cudaLaunchAttributeClusterDimension)
        cluster = dim3(value.clusterDim.x, value.clusterDim.y, value.clusterDim.z);
      if (attribute->id == cudaLaunchAttributeProgrammaticStreamSerialization)
        overlaps = value.programmaticStreamSerializationAllowed;
      if (attribute->id == cudaLaunchAttributeCooperative) cooperative = value.cooperative;
    }
  }

  int64_t send(const char* method, const void* kernel, void** arguments) const {
    return ask(method, find(kernel).module, find(kernel).name, arguments, shared_bytes, overlaps, cooperative, grid.x,
               grid.y, grid.z, block.x, block.y, block.z, cluster.x, cluster.y, cluster.z);
  }
};

Launch launch_of(const cudaLaunchConfig_t* config) {
  Launch launch{config->gridDim, config->blockDim, config->dynamicSmemBytes};
  launch.read(config->attrs, config->numAttrs);
  return launch;
}

thread_local Launch pushed;  // by <<< >>>

const char* fact_of(int attribute) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount: return "sms";
    case cudaDevAttrComputeCapabilityMajor: return "major";
    case cudaDevAttrComputeCapabilityMinor: return "minor";
    case cudaDevAttrWarpSize: return "warp_size";
    case cudaDevAttrMaxThreadsPerBlock: return "threads_per_cta";
    case cudaDevAttrMaxThreadsPerMultiProcessor: return "threads_per_sm";
    case cudaDevAttrMaxBlocksPerMultiprocessor: return "ctas_per_sm";
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return "registers_per_sm";
    case cudaDevAttrMaxSharedMemoryPerBlock: return "shared_without_opt_in";
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return "shared_per_cta";
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return "shared_per_sm";
    case cudaDevAttrReservedSharedMemoryPerBlock: return "shared_reserved";
    case cudaDevAttrL2CacheSize: return "l2_bytes";
    case cudaDevAttrMaxGridDimX: return "grid_x";
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return "grid_yz";
    case cudaDevAttrClusterLaunch:
    case cudaDevAttrCooperativeLaunch:
    case cudaDevAttrMemoryPoolsSupported:
    case cudaDevAttrUnifiedAddressing: return "present";
    default: return nullptr;
  }
}

}  // namespace

extern "C" {

void opengemm_sim_connect(decltype(python) callback) { python = callback; }
int opengemm_sim_refuse(const char* call) { return status(ask("refuse", call)); }

// What nvcc's generated code calls.
void** __cudaRegisterFatBinary(void*) { return (void**)&symbols; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }
void __cudaRegisterFunction(void**, const char* host, char*, const char* name, int, uint3*, uint3*, dim3*, dim3*, int*) {
  add_symbol(host, name, 0);
}
void __cudaRegisterVar(void**, char* host, char*, const char* name, int, size_t, int, int) { add_symbol(host, name, 0); }
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void*) {
  pushed = Launch{grid, block, shared_bytes};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void* stream) {
  *grid = pushed.grid, *block = pushed.block, *shared_bytes = pushed.shared_bytes, *(cudaStream_t*)stream = nullptr;
  return cudaSuccess;
}
cudaError_t __cudaGetKernel(cudaKernel_t* out, const void* kernel) { return give(out, (int64_t)&find(kernel)); }
cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

// Launches and kernel attributes.
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                             cudaStream_t) {
  return status(Launch{grid, block, shared_bytes}.send("launch", kernel, arguments));
}
cudaError_t cudaLaunchCooperativeKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                        size_t shared_bytes, cudaStream_t) {
  return status(Launch{.grid = grid, .block = block, .shared_bytes = shared_bytes, .cooperative = true}.send(
      "launch", kernel, arguments));
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  return status(launch_of(config).send("launch", kernel, arguments));
}
cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize)
    return status(ask("allow_shared", find(kernel).module, find(kernel).name, value));
  if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed)
    return status(ask("allow_large_clusters", find(kernel).module, find(kernel).name, value));
  if (attribute == cudaFuncAttributePreferredSharedMemoryCarveout) return cudaSuccess;
  if (attribute == cudaFuncAttributeClusterSchedulingPolicyPreference) return cudaSuccess;
  return status(ask("refuse_attribute", "cudaFuncSetAttribute", attribute));
}
cudaError_t cudaFuncSetCacheConfig(const void*, cudaFuncCache) { return cudaSuccess; }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void* kernel) {
  *out = {};
  out->numRegs = kernel_fact(kernel, "registers");
  out->sharedSizeBytes = kernel_fact(kernel, "static_shared_bytes");
  out->localSizeBytes = kernel_fact(kernel, "local_bytes");
  out->maxThreadsPerBlock = kernel_fact(kernel, "most_threads");
  out->maxDynamicSharedSizeBytes = kernel_fact(kernel, "dynamic_shared_limit");
  out->ptxVersion = out->binaryVersion = 10 * device_fact("major") + device_fact("minor");
  return status(out->numRegs);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* out, const void* kernel, int threads,
                                                                   size_t shared_bytes, unsigned) {
  return give(out, Launch{dim3(1), dim3(threads), shared_bytes}.send("ctas_per_sm", kernel, nullptr));
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* out, const void* kernel, int threads, size_t bytes) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(out, kernel, threads, bytes, 0);
}
cudaError_t cudaOccupancyMaxActiveClusters(int* out, const void* kernel, const cudaLaunchConfig_t* config) {
  return give(out, launch_of(config).send("active_clusters", kernel, nullptr));
}
cudaError_t cudaOccupancyMaxPotentialClusterSize(int* out, const void* kernel, const cudaLaunchConfig_t*) {
  return give(out, kernel_fact(kernel, "largest_cluster"));
}

// The one device.
cudaError_t cudaGetDevice(int* out) { return constant(out, 0); }
cudaError_t cudaGetDeviceCount(int* out) { return constant(out, 1); }
cudaError_t cudaSetDevice(int device) { return device ? last_error = cudaErrorInvalidDevice : cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* out) { return constant(out, CUDA_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* out) { return constant(out, CUDART_VERSION); }
cudaError_t cudaDeviceGetAttribute(int* out, cudaDeviceAttr attribute, int device) {
  if (device) return last_error = cudaErrorInvalidDevice;
  const char* fact = fact_of(attribute);
  return give(out, fact ? device_fact(fact) : ask("refuse_attribute", "cudaDeviceGetAttribute", attribute));
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
  if (device) return last_error = cudaErrorInvalidDevice;
  *out = {};
  out->major = device_fact("major");
  out->minor = device_fact("minor");
  snprintf(out->name, sizeof out->name, "opengemm simulator of sm_%d%d", out->major, out->minor);
  out->multiProcessorCount = device_fact("sms");
  out->warpSize = device_fact("warp_size");
  out->maxThreadsPerBlock = out->maxThreadsDim[0] = out->maxThreadsDim[1] = device_fact("threads_per_cta");
  out->maxThreadsDim[2] = device_fact("block_z");
  out->maxGridSize[0] = device_fact("grid_x");
  out->maxGridSize[1] = out->maxGridSize[2] = device_fact("grid_yz");
  out->maxThreadsPerMultiProcessor = device_fact("threads_per_sm");
  out->maxBlocksPerMultiProcessor = device_fact("ctas_per_sm");
  out->regsPerBlock = out->regsPerMultiprocessor = device_fact("registers_per_sm");
  out->sharedMemPerBlock = device_fact("shared_without_opt_in");
  out->sharedMemPerBlockOptin = device_fact("shared_per_cta");
  out->sharedMemPerMultiprocessor = device_fact("shared_per_sm");
  out->reservedSharedMemPerBlock = device_fact("shared_reserved");
  out->l2CacheSize = device_fact("l2_bytes");
  out->totalGlobalMem = device_fact("memory_bytes");
  out->clusterLaunch = out->cooperativeLaunch = out->unifiedAddressing = out->memoryPoolsSupported = 1;
  return cudaSuccess;
}

// Memory.
cudaError_t cudaMalloc(void** out, size_t bytes) { return give(out, ask("allocate", bytes)); }
cudaError_t cudaMallocAsync(void** out, size_t bytes, cudaStream_t) { return cudaMalloc(out, bytes); }
cudaError_t cudaFree(void* pointer) { return status(ask("free", pointer)); }
cudaError_t cudaFreeAsync(void* pointer, cudaStream_t) { return cudaFree(pointer); }
cudaError_t cudaMemset(void* to, int byte, size_t bytes) { return status(ask("fill", to, byte, bytes)); }
cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t) { return cudaMemset(to, byte, bytes); }
cudaError_t cudaMemset2DAsync(void* to, size_t pitch, int byte, size_t width, size_t height, cudaStream_t) {
  for (size_t row = 0; row < height; ++row)
    if (cudaError_t error = cudaMemset((char*)to + row * pitch, byte, width)) return error;
  return cudaSuccess;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const bool both = kind == cudaMemcpyDeviceToDevice;
  return status(
      ask("copy", to, from, bytes, both || kind == cudaMemcpyHostToDevice, both || kind == cudaMemcpyDeviceToHost));
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpy(to, from, bytes, kind);
}
cudaError_t cudaGetSymbolAddress(void** out, const void* symbol) { return give(out, ask("variable", find(symbol).name)); }
cudaError_t cudaMemcpyToSymbol(const void* symbol, const void* from, size_t bytes, size_t offset, cudaMemcpyKind kind) {
  const int64_t address = ask("variable", find(symbol).name);
  return address < 0 ? status(address) : cudaMemcpy((char*)address + offset, from, bytes, kind);
}
cudaError_t cudaMemcpyFromSymbol(void* to, const void* symbol, size_t bytes, size_t offset, cudaMemcpyKind kind) {
  const int64_t address = ask("variable", find(symbol).name);
  return address < 0 ? status(address) : cudaMemcpy(to, (char*)address + offset, bytes, kind);
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  const bool on_device = ask("is_device_memory", pointer) > 0;
  *out = {};
  out->type = on_device ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  out->device = on_device ? 0 : cudaInvalidDeviceId;
  (on_device ? out->devicePointer : out->hostPointer) = const_cast<void*>(pointer);
  return cudaSuccess;
}

// Every call finishes before it returns, so streams and events have nothing to order.
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaStreamCreate(cudaStream_t* out) { return constant(out, 0); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned) { return constant(out, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* out) { return constant(out, 0); }
cudaError_t cudaEventCreate(cudaEvent_t* out) { return constant(out, 0); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) { return constant(out, 0); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }

// Errors.
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}
const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorMisalignedAddress: return "misaligned address";
    case cudaErrorNotSupported: return "operation not supported";
    case cudaErrorInvalidClusterSize: return "invalid cluster size";
    default: return "an error that the simulator has no text for";
  }
}
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// The driver.
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* out) { return driver(cudaDriverGetVersion(out)); }
CUresult cuDeviceGet(CUdevice* out, int) { return driver(cudaGetDevice(out)); }
CUresult cuCtxGetDevice(CUdevice* out) { return driver(cudaGetDevice(out)); }
CUresult cuCtxGetId(CUcontext, unsigned long long* out) { return *out = 1, CUDA_SUCCESS; }  // a library has only one
CUresult cuDeviceGetAttribute(int* out, CUdevice_attribute attribute, CUdevice device) {
  return driver(cudaDeviceGetAttribute(out, cudaDeviceAttr(attribute), device));
}
CUresult cuGetErrorString(CUresult error, const char** out) {
  return driver(give(out, (int64_t)cudaGetErrorString(cudaError_t(error))));
}
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  return driver(status(
      ask("encode_tensor_map", map, type, rank, address, sizes, strides, box, steps, interleave, swizzle, promotion, fill)));
}
CUresult cuModuleLoadData(CUmodule* out, const void* ptx) { return driver(give(out, ask("load_module", ptx))); }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* out, CUmodule module, const char* name) {
  return driver(give(out, (int64_t)add_symbol(nullptr, name, (int64_t)module)));
}
CUresult cuFuncSetAttribute(CUfunction kernel, CUfunction_attribute attribute, int value) {
  return driver(cudaFuncSetAttribute(kernel, cudaFuncAttribute(attribute), value));
}
CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments,
                        void** packed_arguments) {
  if (packed_arguments) return CUresult(opengemm_sim_refuse("cuLaunchKernel with packed arguments"));
  return driver(cudaLaunchKernel(kernel, dim3(grid_x, grid_y, grid_z), dim3(block_x, block_y, block_z), arguments,
                                 shared_bytes, stream));
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void** arguments, void** packed_arguments) {
  if (packed_arguments) return CUresult(opengemm_sim_refuse("cuLaunchKernelEx with packed arguments"));
  Launch launch{dim3(config->gridDimX, config->gridDimY, config->gridDimZ),
                dim3(config->blockDimX, config->blockDimY, config->blockDimZ), config->sharedMemBytes};
  launch.read(reinterpret_cast<const cudaLaunchAttribute*>(config->attrs), config->numAttrs);
  return driver(status(launch.send("launch", kernel, arguments)));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
#define ENTRY(call) {#call, (void*)call}
  const struct {
    const char* name;
    void* function;
  } entries[] = {ENTRY(cuTensorMapEncodeTiled), ENTRY(cuDriverGetVersion), ENTRY(cuDeviceGetAttribute),
                 ENTRY(cuCtxGetDevice),         ENTRY(cuGetErrorString),   ENTRY(cuModuleLoadData),
                 ENTRY(cuModuleGetFunction),    ENTRY(cuFuncSetAttribute), ENTRY(cuLaunchKernel),
                 ENTRY(cuLaunchKernelEx),       ENTRY(cuCtxGetId)};
  *out = nullptr;
  for (const auto& entry : entries)
    if (!strcmp(entry.name, name)) *out = entry.function;
  if (result) *result = *out ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return *out ? cudaSuccess : cudaError_t(opengemm_sim_refuse(name));
}
cudaError_t cudaGetDriverEntryPoint(const char* name, void** out, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(name, out, CUDA_VERSION, flags, result);
}

}  // extern "C"
