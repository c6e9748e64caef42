// What one of its slots adds to a token. A negative row stands for zeros.
struct Term {
  int32_t row;
  float weight;
};
