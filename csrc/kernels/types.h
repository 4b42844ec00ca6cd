// Element types. Generated code includes no standard header: that keeps compilation quick, and NVRTC has
// none.
namespace mf {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
using f32 = float;
using f64 = double;
struct bf16;
struct f16;
struct boolean;
struct packed16;  // a word of a quantized weight

// How a type is held in a register and in memory. A boolean's lane is 0 or 1.
template <class InRegister, class InMemory>
struct HeldAs {
  using Register = InRegister;
  using Memory = InMemory;
};
template <class T>
struct Held : HeldAs<T, T> {};
template <>
struct Held<bf16> : HeldAs<f32, u16> {};
template <>
struct Held<f16> : HeldAs<f32, u16> {};
template <>
struct Held<boolean> : HeldAs<i32, u8> {};
template <>
struct Held<packed16> : HeldAs<i32, u16> {};
template <class T>
using Register = typename Held<T>::Register;
template <class T>
using Memory = typename Held<T>::Memory;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;
template <class T>
constexpr bool kIsFloat = kSame<T, f32> || kSame<T, f64>;

// A count of live lanes that is known at compile time. At the end of a row it is a plain int.
struct AllLanes {};

// Where a vector lies in a tile.
struct Spot {
  u32 row, column;
  bool is_in_last_row;
};

}  // namespace mf
