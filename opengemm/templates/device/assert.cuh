// The system call behind `assert`, which -DNDEBUG would remove. It prints the message and ends the CUDA context.
extern "C" __device__ void __assertfail(const char* message, const char* file, unsigned line, const char* function,
                                        size_t char_size);
#define DEVICE_ASSERT(holds, message) ((holds) ? void() : __assertfail(message, __FILE__, __LINE__, __func__, 1))
