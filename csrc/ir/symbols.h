// Sizes that stand for many values, so that one trace or one plan serves many shapes.
//
// A symbolic number has a current value, and remembers how it was computed from the inputs of its `Symbols`.
// A comparison answers from the current values, and records that answer as a condition. Whatever was built
// from such numbers is therefore right for any other inputs that meet the conditions.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "ir/base.h"

namespace meshfuser {

// They mean what they do in Python. The last five take one operand.
enum class Operator {
  input,
  integer,
  real,
  add,
  subtract,
  multiply,
  floor_divide,
  modulo,
  minimum,
  maximum,
  divide,
  power,
  floor,
  bit_length,
  to_float32,
  float32_bits,
  float64_bits,
};

class Symbols;

// An integer or a double. With no `symbols` it is a plain constant.
struct Symbolic {
  int64_t bits = 0;
  bool is_real = false;
  uint32_t term = 0;
  std::shared_ptr<Symbols> symbols;

  Symbolic(int64_t value = 0) : bits(value) {}
  static Symbolic real(double value);

  double as_double() const;
  // The same number, as a constant if the conditions so far allow it only one value.
  Symbolic simplified() const;
  // Its value for large inputs, which records nothing. Only choices of speed may go by it.
  double typical() const;
  // Makes its current value a condition, and gives that.
  Symbolic pinned() const;
};

using Size = Symbolic;
using Shape = std::vector<Size>;

// How Python holds a number that is not a constant.
struct Symbol {
  Symbolic number;
};

// It is false for an overflow or a division by zero, for which `apply` raises.
bool is_defined(Operator op, const Symbolic& a, const Symbolic& b);
Symbolic apply(Operator op, const Symbolic& a, const Symbolic& b = {});
bool operator==(const Symbolic& a, const Symbolic& b);
bool operator<(const Symbolic& a, const Symbolic& b);
// It prints the current value, and records nothing.
std::ostream& operator<<(std::ostream& out, const Symbolic& number);

inline bool operator>(const Size& a, const Size& b) { return b < a; }
inline bool operator<=(const Size& a, const Size& b) { return !(b < a); }
inline bool operator>=(const Size& a, const Size& b) { return !(a < b); }
inline Size operator+(const Size& a, const Size& b) { return apply(Operator::add, a, b); }
inline Size operator-(const Size& a, const Size& b) { return apply(Operator::subtract, a, b); }
inline Size operator*(const Size& a, const Size& b) { return apply(Operator::multiply, a, b); }
inline Size operator/(const Size& a, const Size& b) { return apply(Operator::floor_divide, a, b); }
inline Size operator%(const Size& a, const Size& b) { return apply(Operator::modulo, a, b); }
// Unlike a comparison, these record no condition.
inline Size minimum(const Size& a, const Size& b) { return apply(Operator::minimum, a, b); }
inline Size maximum(const Size& a, const Size& b) { return apply(Operator::maximum, a, b); }
inline Size ceil_div(const Size& a, const Size& b) { return 0 - (0 - a) / b; }

// The terms that were computed from some inputs, and the conditions on them.
//
// There is no algebra here. Each term is also computed for two made-up sets of inputs, and one that agrees
// with an earlier term every time is replaced by it. That they are equal becomes a condition, so a
// coincidence can cost another plan but never a wrong one. For example, a reshape's `n * 64 / 64` agrees with
// `n` for all three, so what follows is computed from `n`, and `evaluate` checks that the two are still
// equal.
class Symbols : public std::enable_shared_from_this<Symbols> {
 public:
  // An input or a constant has its position or its bits in `a`. Otherwise `a` and `b` are earlier terms.
  using Term = std::tuple<Operator, int64_t, int64_t>;
  // Two terms, whether they were compared by < and not by ==, and the answer.
  using Condition = std::tuple<uint32_t, uint32_t, bool, bool>;

  explicit Symbols(std::vector<int64_t> inputs) : inputs_(std::move(inputs)) {}
  // Makes a sealed copy of what `inputs`, `terms` and `conditions` gave.
  Symbols(std::vector<int64_t> inputs, std::vector<Term> terms, std::set<Condition> conditions);

  // Lets an input vary. Any other must keep its value, and so must one that is less than 2.
  Size input(size_t position);
  Symbolic at(uint32_t term);
  // From here on a new term or condition is an error, since those who have checked the others would miss it.
  void seal() { is_sealed_ = true; }

  // The value of each term for other inputs, unless those break a condition. They may be symbolic themselves:
  // the conditions are then checked for their current values, but not recorded again.
  std::optional<std::vector<Symbolic>> evaluate(const Shape& inputs) const;

  const std::vector<int64_t>& inputs() const { return inputs_; }
  const std::vector<Term>& terms() const { return terms_; }
  const std::set<Condition>& conditions() const { return conditions_; }

 private:
  friend Symbolic;
  friend Symbolic apply(Operator, const Symbolic&, const Symbolic&);
  friend bool operator==(const Symbolic&, const Symbolic&);
  friend bool operator<(const Symbolic&, const Symbolic&);

  // A term's bits for the current inputs and for the made-up ones, and whether it is real.
  using Samples = std::pair<std::array<int64_t, 3>, bool>;

  Samples samples_of(const Term& term) const;
  uint32_t append(const Term& term);
  uint32_t add(const Term& term);
  void simplify(uint32_t term);
  uint32_t term_of(const Symbolic& number);
  uint32_t representative(uint32_t term) const;
  bool is_constant(uint32_t term) const;
  void record(uint32_t a, uint32_t b, bool is_less, bool answer);

  std::vector<int64_t> inputs_;
  std::vector<Term> terms_;
  std::set<Condition> conditions_;
  std::vector<Samples> samples_;
  std::vector<uint32_t> equals_;  // for each term, itself or a simpler one that a condition makes it equal to
  std::map<Term, uint32_t> by_term_;
  std::map<Samples, uint32_t> by_samples_;
  bool is_sealed_ = false;
};

}  // namespace meshfuser
