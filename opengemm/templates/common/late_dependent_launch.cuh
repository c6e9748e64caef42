// A dependent launch starts while the previous kernel in the stream is finishing. Every thread waits for that one's
// end before it reads or writes global memory. One thread of each CTA later lets the next kernel start.
__device__ __forceinline__ void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ __forceinline__ void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
