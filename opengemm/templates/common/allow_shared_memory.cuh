// Opts a kernel in to large shared memory, which also gives a new thread the context that the driver needs. That is
// slow beside a launch, so a thread does it only when it finds itself in another context.
template <auto kKernel, int kBytes>
cudaError_t allow_shared_memory() {
  static const auto context_id = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuCtxGetId", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuCtxGetId)>(function);
  }();
  thread_local unsigned long long allowed_in = ~0ull;
  unsigned long long id;
  const bool has_context = context_id != nullptr && context_id(nullptr, &id) == CUDA_SUCCESS;
  if (has_context && id == allowed_in) return cudaSuccess;
  RETURN_IF_FAILED(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes));
  if (has_context) allowed_in = id;
  return cudaSuccess;
}
