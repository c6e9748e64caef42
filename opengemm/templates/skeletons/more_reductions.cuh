struct Product {
  template <typename T>
  __device__ T operator()(T a, T b) const { return a * b; }
};

struct Greatest {
  template <typename T>
  __device__ T operator()(T a, T b) const { return maximum(a, b); }
};

struct Least {
  template <typename T>
  __device__ T operator()(T a, T b) const { return minimum(a, b); }
};
