constexpr int kNoToken = -1;

__device__ __forceinline__ void require_token(int token, const Matrix& tokens) {
  if (token < 0 || token >= tokens.rows) __trap();  // it names nothing
}

// The row of `tokens` that entry `index` of the list names, if that entry lies from `first` up to `end`.
__device__ __forceinline__ int token_at(const int* gather, const Matrix& tokens, int index, int first, int end) {
  if (index < first || index >= end) return kNoToken;
  const int token = gather[index];
  require_token(token, tokens);
  return token;
}
