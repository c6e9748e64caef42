// ---- Cluster launch control ----
//
// A running cluster can cancel one that has not started, and do its work.

// One thread of the cluster asks. The hardware writes the answer to every CTA, and credits its bytes to `arrived`.
__device__ __forceinline__ void try_to_cancel(uint4& answer, Barrier& arrived) {
  asm volatile("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
  asm volatile(
      "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.multicast::cluster::all.b128"
      " [%0], [%1];"
      ::"r"(shared_address(&answer)), "r"(arrived.address())
      : "memory");
}

struct Cancellation {
  uint32_t succeeded, first_cta = 0;
};

__device__ __forceinline__ Cancellation read_answer(const uint4& answer) {
  Cancellation result;
  asm volatile(
      "{ .reg .b128 answer; .reg .pred p;"
      "ld.shared.b128 answer, [%2];"
      "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, answer;"
      "@p clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {%1, _, _, _}, answer;"
      "selp.u32 %0, 1, 0, p; }"
      : "=r"(result.succeeded), "+r"(result.first_cta)
      : "r"(shared_address(&answer))
      : "memory");
  // With the fence in try_to_cancel, this keeps a later answer from overtaking our read.
  asm volatile("fence.proxy.async::generic.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  return result;
}
