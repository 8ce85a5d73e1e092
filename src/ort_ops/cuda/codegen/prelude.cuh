// What every generated kernel starts with. NVRTC compiles it with all functions on the device and
// with no headers. It is plain C++ too, so that tests can run it on the host.
typedef long long int64;
typedef int int32;
typedef short int16;
typedef signed char int8;
typedef unsigned char uint8;
typedef unsigned long long uint64;
typedef float float32;
typedef double float64;
struct bfloat16 {
  unsigned short bits;
};
struct float16 {
  unsigned short bits;
};
// Any byte but 0 is true.
struct boolean {
  uint8 byte;
  __forceinline__ boolean() = default;
  __forceinline__ boolean(bool x) : byte(x) {}
  __forceinline__ operator bool() const { return byte != 0; }
};

#define UNROLLED _Pragma("unroll")
#define UPTO(i, count) UNROLLED for (int i = 0; i < count; ++i)

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;
template <class T>
constexpr bool is_float = same<T, float> || same<T, double>;

// As eager does, this leaves an error on the device for the next call that waits for it.
__forceinline__ void fail(const char* message) { __assertfail(message, "ortbridge", 0, "", 1); }

// Memory.

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <class T, int N>
__forceinline__ void load(T (&to)[N], const T* from) {
  const Pack<T, N> pack = *reinterpret_cast<const Pack<T, N>*>(from);
  UPTO(l, N) to[l] = pack.at[l];
}

template <class T, int N>
__forceinline__ void store(T* to, const Pack<T, N>& pack) {
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

// Casts.

__forceinline__ float widen(bfloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }

__forceinline__ bfloat16 to_bfloat16(float x) {
  bfloat16 y;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
#else
  const unsigned bits = __float_as_uint(x);
  y.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  return y;
}

#ifdef __CUDA_ARCH__
__forceinline__ float widen(float16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}
__forceinline__ float16 to_float16(float x) {
  float16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}
#else
inline float widen(float16 x) { return __builtin_bit_cast(_Float16, x); }
inline float16 to_float16(float x) { return __builtin_bit_cast(float16, _Float16(x)); }
#endif

template <class To, class From>
__forceinline__ To cast(From x) {
  if constexpr (same<To, From>) {
    return x;
  } else if constexpr (same<From, boolean>) {
    return cast<To>(int(bool(x)));
  } else if constexpr (same<From, bfloat16> || same<From, float16>) {
    return cast<To>(widen(x));
  } else if constexpr (same<To, boolean>) {
    return x != 0;
  } else if constexpr (same<To, bfloat16>) {
    return to_bfloat16(float(x));
  } else if constexpr (same<To, float16>) {
    return to_float16(float(x));
  } else if constexpr (same<To, uint8>) {
    return To(int64(x));
  } else if constexpr (sizeof(To) < 4) {
    return To(int(x));
  } else {
    return To(x);
  }
}

// NVRTC knows the C library's functions by itself.
#ifndef __CUDA_ARCH__
#define DECLARE1(name)             \
  extern "C" float name##f(float); \
  extern "C" double name(double);
#define DECLARE2(name)                    \
  extern "C" float name##f(float, float); \
  extern "C" double name(double, double);
LIBRARY_FUNCTIONS(DECLARE1, DECLARE2)
#endif

// The primitives of schema/primitives.h. The caller converts each result to its dtype. Integers are
// added and multiplied unsigned, where overflow is defined.
namespace op {

#define UNARY(name)  \
  template <class T> \
  __forceinline__ auto name(T x)
#define BINARY(name) \
  template <class T> \
  __forceinline__ auto name(T x, T y)
#define LIBRARY1(name)                                         \
  __forceinline__ float name(float x) { return ::name##f(x); } \
  __forceinline__ double name(double x) { return ::name(x); }
#define LIBRARY2(name)                                                     \
  __forceinline__ float name(float x, float y) { return ::name##f(x, y); } \
  __forceinline__ double name(double x, double y) { return ::name(x, y); }
#define FORMULA1(name, formula) \
  UNARY(name) { return formula; }
#define FORMULA2(name, formula) \
  BINARY(name) { return formula; }

// The generator defines these two lists before this text.
// clang-format off
LIBRARY_FUNCTIONS(LIBRARY1, LIBRARY2)
FORMULAS(FORMULA1, FORMULA2)
LIBRARY1(floor) LIBRARY1(ceil) LIBRARY1(trunc) LIBRARY1(rint) LIBRARY1(fabs) LIBRARY1(rsqrt)
LIBRARY2(fmod) LIBRARY2(pow);
// clang-format on

UNARY(wrapping) {
  if constexpr (is_float<T>) {
    return x;
  } else if constexpr (sizeof(T) == 8) {
    return uint64(x);
  } else {
    return unsigned(x);
  }
}

template <class T>
__forceinline__ T where(boolean condition, T x, T y) {
  return condition ? x : y;
}
BINARY(eq) { return x == y; }
BINARY(ne) { return x != y; }
BINARY(lt) { return x < y; }
BINARY(le) { return x <= y; }
UNARY(neg) { return T(-wrapping(x)); }
BINARY(add) { return T(wrapping(x) + wrapping(y)); }
BINARY(sub) { return T(wrapping(x) - wrapping(y)); }
BINARY(mul) { return T(wrapping(x) * wrapping(y)); }
BINARY(max) { return x > y || x != x ? x : y; }
BINARY(min) { return x < y || x != x ? x : y; }
UNARY(round) { return rint(x); }

UNARY(abs) {
  if constexpr (is_float<T>) {
    return fabs(x);
  } else {
    return x < 0 ? neg(x) : x;
  }
}

// On a GPU, eager's integer division by zero is no error, and gives all bits set.
BINARY(div) {
  if constexpr (is_float<T>) {
    return x / y;
  } else {
    return y == 0 ? T(-1) : int64(y) == -1 ? neg(x) : T(x / y);
  }
}

BINARY(fmod) { return y == 0 ? T(-1) : sub(x, mul(div(x, y), y)); }
BINARY(rounds_up) { return x != 0 && (x < 0) != (y < 0); }

BINARY(remainder) {
  const T rest = fmod(x, y);
  return rounds_up(rest, y) ? add(rest, y) : rest;
}

// Python's x // y, which agrees with x % y where floor(x / y) may not.
BINARY(floor_div) {
  if (y == 0) return div(x, y);
  const T rest = fmod(x, y);
  const T near = sub(div(sub(x, rest), y), T(rounds_up(rest, y)));
  if constexpr (is_float<T>) {
    if (near == 0) return copysign(T(0), x / y);
    const T whole = floor(near);
    return near - whole > T(0.5) ? whole + 1 : whole;
  } else {
    return near;
  }
}

BINARY(pow) {
  if (y < 0) return T(x == 1 || int64(x) == -1 ? (y % 2 == 0 ? 1 : x) : 0);
  T result = 1;
  for (; y != 0; y /= 2, x = mul(x, x)) result = y % 2 != 0 ? mul(result, x) : result;
  return result;
}

UNARY(bit_not) {
  if constexpr (same<T, boolean>) {
    return !x;
  } else {
    return ~x;
  }
}
BINARY(bit_and) { return x & y; }
BINARY(bit_or) { return x | y; }
BINARY(bit_xor) { return x ^ y; }
BINARY(shift_left) { return uint64(y) < 8 * sizeof(T) ? wrapping(x) << y : 0; }
BINARY(shift_right) { return int64(x) >> (uint64(y) < 8 * sizeof(T) ? y : 63); }

UNARY(normal_cdf) { return T(0.5) * (1 + erf(x * T(0.70710678118654752440))); }
UNARY(gelu) { return x * normal_cdf(x); }
UNARY(gelu_slope) { return normal_cdf(x) + x * exp(T(-0.5) * x * x) * T(0.39894228040143267794); }
constexpr double kGeluScale = 0.79788456080286535588, kGeluCubic = 0.044715;
UNARY(gelu_gate) { return T(0.5) * (1 + tanh(T(kGeluScale) * (x + T(kGeluCubic) * x * x * x))); }
UNARY(gelu_tanh) { return x * gelu_gate(x); }

UNARY(gelu_tanh_slope) {
  const T gate = gelu_gate(x);
  return gate + x * gate * (1 - gate) * T(2 * kGeluScale) * (1 + T(3 * kGeluCubic) * x * x);
}

// The bits of schema/random.h, whose constants the generator puts before this text.
__forceinline__ unsigned mix(unsigned x, unsigned key) {
  x = (x ^ (x >> 16)) * kFirstMultiplier;
  x = (x ^ (x >> 15) ^ key) * kSecondMultiplier;
  return x ^ (x >> 15);
}

__forceinline__ float uniform(int64 seed, int64 index) {
  const unsigned low = seed, high = seed >> 32;
  const unsigned offset = mix(mix(low, kIndexStep), high);
  const unsigned key = mix(mix(high, kFirstMultiplier) ^ offset, low);
  const unsigned bits =
      mix(unsigned(index) * kIndexStep + offset, unsigned(index >> 32) * kIndexStep + key);
  return float(bits >> 8) * 0x1p-24f;
}

__forceinline__ int64 checked(int64 index, int64 size) {
  if (uint64(index) < uint64(size)) return index;
  fail("index out of bounds");
  return 0;
}

}  // namespace op

// Reductions. Each starts empty, takes elements with their places, and merges with another.

template <class T>
struct Sum {
  T value = 0;
  __forceinline__ void add(T x, int64) { value = op::add(value, x); }
  __forceinline__ void merge(const Sum& other) { add(other.value, 0); }
};

template <class T>
struct Product {
  T value = 1;
  __forceinline__ void add(T x, int64) { value = op::mul(value, x); }
  __forceinline__ void merge(const Product& other) { add(other.value, 0); }
};

template <class T, bool kLargest>
__forceinline__ T limit() {
  if constexpr (is_float<T>) {
    return __uint_as_float(kLargest ? 0x7f800000 : 0xff800000);
  } else {
    const T largest = same<T, uint8> ? T(255) : T(~uint64(0) >> (65 - 8 * sizeof(T)));
    return kLargest ? largest : T(~largest);
  }
}

template <class T, bool kLargest>
struct Extreme {
  T value = limit<T, !kLargest>();
  __forceinline__ void add(T x, int64) { value = kLargest ? op::max(value, x) : op::min(value, x); }
  __forceinline__ void merge(const Extreme& other) { add(other.value, 0); }
};

// The first of the best. NaN beats every number.
template <class T, bool kLargest>
struct Search {
  T value = limit<T, !kLargest>();
  int64 place = limit<int64, true>();
  __forceinline__ void add(T x, int64 at) {
    const bool ties = x == value || (x != x && value != value);
    if (ties ? at < place : x != x || (kLargest ? x > value : x < value)) value = x, place = at;
  }
  __forceinline__ void merge(const Search& other) { add(other.value, other.place); }
};

// Welford's mean and sum of squared deviations, which do not cancel where the mean is large.
template <class T>
struct Moments {
  T count = 0, centre = 0, squares = 0;
  __forceinline__ void add(T x, int64) {
    const T step = x - centre;
    count += 1;
    centre += same<T, float> ? __fdividef(step, count) : step / count;
    squares += step * (x - centre);
  }
  __forceinline__ void merge(const Moments& other) {
    if (other.count == 0) return;
    const T step = other.centre - centre, share = other.count / (count + other.count);
    centre += step * share;
    squares += other.squares + (count == 0 ? 0 : step * step * count * share);
    count += other.count;
  }
  __forceinline__ T mean() const { return count == 0 ? count / count : centre; }
};

template <class A>
__forceinline__ A from_lane_xor(const A& own, int mask) {
  constexpr int kWords = (sizeof(A) + 3) / 4;
  unsigned words[kWords] = {};
  memcpy(words, &own, sizeof(A));
  UPTO(i, kWords) words[i] = __shfl_xor_sync(0xffffffffu, words[i], mask);
  A other;
  memcpy(&other, words, sizeof(A));
  return other;
}

// Gives each of kCount threads, which stand kStep apart, what all of them have taken. Both are
// powers of two. All threads of the block call this, and `room` has a place for each.
template <int kCount, int kStep, class A>
__forceinline__ void combine(A& own, void* room) {
  constexpr int kSpan = kCount * kStep, kAcrossWarps = kStep < 32 ? 32 : kStep;
  UNROLLED for (int mask = kStep; mask < kSpan && mask < 32; mask *= 2) {
    own.merge(from_lane_xor(own, mask));
  }
  if constexpr (kSpan > kAcrossWarps) {
    A* places = static_cast<A*>(room);
    places[threadIdx.x] = own;
    __syncthreads();
    const A* first = places + threadIdx.x / kSpan * kSpan + threadIdx.x % kAcrossWarps;
    own = *first;
    for (int i = kAcrossWarps; i < kSpan; i += kAcrossWarps) own.merge(first[i]);
    __syncthreads();
  }
}
