// How many clusters of this launch the current device runs at once. The query is slow, hence the memo.
template <auto kKernel>
cudaError_t resident_clusters(Launch launch, int* clusters) {
  constexpr int kRememberedDevices = 64;
  thread_local int remembered[kRememberedDevices];
  int device;
  RETURN_IF_FAILED(cudaGetDevice(&device));
  *clusters = device < kRememberedDevices ? remembered[device] : 0;
  if (*clusters > 0) return cudaSuccess;
  launch.cluster_size = max(launch.cluster_size, 1);  // the query needs one
  cudaLaunchAttribute attributes[2] = {};
  const cudaLaunchConfig_t config = launch.config(attributes);
  RETURN_IF_FAILED(cudaOccupancyMaxActiveClusters(clusters, kKernel, &config));
  if (device < kRememberedDevices) remembered[device] = *clusters;
  return *clusters > 0 ? cudaSuccess : cudaErrorLaunchOutOfResources;
}
