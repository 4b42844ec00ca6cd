#include "ir/symbols.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace meshfuser {
namespace {

using Outcome = std::optional<Symbolic>;  // empty for an overflow or a division by zero

Symbolic constant(int64_t bits, bool is_real) {
  Symbolic number(bits);
  number.is_real = is_real;
  return number;
}

Symbolic current(const Symbolic& number) { return constant(number.bits, number.is_real); }

Outcome finite(double value) { return std::isfinite(value) ? Outcome(Symbolic::real(value)) : std::nullopt; }

Outcome of_integers(Operator op, int64_t a, int64_t b) {
  using enum Operator;
  int64_t result = 0;
  if (op == add) return __builtin_add_overflow(a, b, &result) ? Outcome() : result;
  if (op == subtract) return __builtin_sub_overflow(a, b, &result) ? Outcome() : result;
  if (op == multiply) return __builtin_mul_overflow(a, b, &result) ? Outcome() : result;
  if (op == minimum) return std::min(a, b);
  if (op == maximum) return std::max(a, b);
  if (op == floor) return a;
  if (op == bit_length) return int64_t(std::bit_width(a < 0 ? -uint64_t(a) : uint64_t(a)));
  if (b == 0 || (a == INT64_MIN && b == -1)) return std::nullopt;
  const bool rounds_down = a % b != 0 && (a < 0) != (b < 0);
  return op == floor_divide ? a / b - rounds_down : a % b + rounds_down * b;
}

Outcome of_reals(Operator op, double a, double b) {
  using enum Operator;
  if (op == add) return finite(a + b);
  if (op == subtract) return finite(a - b);
  if (op == multiply) return finite(a * b);
  if (op == minimum) return finite(std::min(a, b));
  if (op == maximum) return finite(std::max(a, b));
  if (op == divide) return finite(a / b);
  if (op == power) return finite(std::pow(a, b));
  if (op == to_float32) return finite(static_cast<float>(a));
  if (op == float32_bits) return std::bit_cast<int32_t>(static_cast<float>(a));
  if (op == float64_bits) return std::bit_cast<int64_t>(a);
  if (op == floor && std::abs(a) < 0x1p63) return static_cast<int64_t>(std::floor(a));
  return std::nullopt;
}

bool takes_reals(Operator op) {
  return op == Operator::divide || op == Operator::power || op >= Operator::to_float32;
}

// It looks only at the current values.
Outcome compute(Operator op, const Symbolic& a, const Symbolic& b) {
  if (a.is_real || b.is_real || takes_reals(op)) return of_reals(op, a.as_double(), b.as_double());
  return of_integers(op, a.bits, b.bits);
}

bool compare(const Symbolic& a, const Symbolic& b, bool is_less) {
  if (a.is_real || b.is_real) return is_less ? a.as_double() < b.as_double() : a.as_double() == b.as_double();
  return is_less ? a.bits < b.bits : a.bits == b.bits;
}

// It is null if both are constants by now.
Symbols* owner(const Symbolic& a, const Symbolic& b) {
  if (!a.symbols && !b.symbols) return nullptr;
  Symbols *first = a.simplified().symbols.get(), *second = b.simplified().symbols.get();
  require(!first || !second || first == second, "sizes of two traces or plans have met");
  return first ? first : second;
}

}  // namespace

Symbolic Symbolic::real(double value) { return constant(std::bit_cast<int64_t>(value), true); }

double Symbolic::as_double() const {
  return is_real ? std::bit_cast<double>(bits) : static_cast<double>(bits);
}

Symbolic Symbolic::simplified() const { return symbols ? symbols->at(term) : *this; }

double Symbolic::typical() const {
  if (!symbols) return as_double();
  const int64_t sample = symbols->samples_[symbols->representative(term)].first[2];
  return sample < INT64_MIN / 2 && !is_real ? 0x1p63 : constant(sample, is_real).as_double();
}

Symbolic Symbolic::pinned() const {
  if (simplified().symbols)
    symbols->record(symbols->term_of(*this), symbols->term_of(current(*this)), false, true);
  return current(*this);
}

bool is_defined(Operator op, const Symbolic& a, const Symbolic& b) { return compute(op, a, b).has_value(); }

Symbolic apply(Operator op, const Symbolic& a, const Symbolic& b) {
  const Outcome result = compute(op, a, b);
  if (!result && op == Operator::multiply)
    require(false, "the size ", a, " x ", b, " does not fit in 64 bits");
  require(result.has_value(), "arithmetic on the sizes ", a, " and ", b, " overflows or divides by zero");
  Symbols* symbols = owner(a, b);
  if (!symbols) return *result;
  return symbols->at(symbols->add({op, symbols->term_of(a), symbols->term_of(b)}));
}

bool operator==(const Symbolic& a, const Symbolic& b) {
  const bool answer = compare(a, b, false);
  if (Symbols* symbols = owner(a, b))
    symbols->record(symbols->term_of(a), symbols->term_of(b), false, answer);
  return answer;
}

bool operator<(const Symbolic& a, const Symbolic& b) {
  const bool answer = compare(a, b, true);
  if (Symbols* symbols = owner(a, b)) symbols->record(symbols->term_of(a), symbols->term_of(b), true, answer);
  return answer;
}

std::ostream& operator<<(std::ostream& out, const Symbolic& number) {
  return number.is_real ? out << number.as_double() : out << number.bits;
}

Symbols::Symbols(std::vector<int64_t> inputs, std::vector<Term> terms, std::set<Condition> conditions)
    : inputs_(std::move(inputs)), conditions_(std::move(conditions)) {
  for (const Term& term : terms) append(term);
  for (const auto& [a, b, is_less, answer] : conditions_) {
    require(std::max(a, b) < terms_.size(), "a condition names no term");
  }
  seal();
}

Size Symbols::input(size_t position) {
  if (inputs_.at(position) < 2) return inputs_[position];
  const Size size = at(add({Operator::input, position, 0}));
  record(term_of(size), term_of(2), true, false);
  return size;
}

Symbolic Symbols::at(uint32_t term) {
  term = representative(term);
  Symbolic number = constant(samples_[term].first[0], samples_[term].second);
  if (!is_constant(term)) {
    number.term = term;
    number.symbols = shared_from_this();
  }
  return number;
}

Symbols::Samples Symbols::samples_of(const Term& term) const {
  const auto [op, a, b] = term;
  if (op == Operator::input) {
    // The two leave different remainders by 2, 3, 4 and 8, so that no rounding up looks like a plain sum.
    const int64_t small = 2 + a % 3, large = small + 1009 + 72 * (a % 101);
    return {{inputs_.at(a), small, large}, false};
  }
  if (op == Operator::integer || op == Operator::real) return {{a, a, a}, op == Operator::real};
  const Samples &first = samples_[representative(a)], &second = samples_[representative(b)];
  Samples samples;
  for (size_t i = samples.first.size(); i-- > 0;) {
    const Outcome value =
        compute(op, constant(first.first[i], first.second), constant(second.first[i], second.second));
    samples.first[i] = value ? value->bits : INT64_MIN + terms_.size();  // which matches no other term
    samples.second = value && value->is_real;
  }
  return samples;
}

uint32_t Symbols::append(const Term& term) {
  require(!is_sealed_, "a size was used after its plan was made");
  const uint32_t index = terms_.size();
  samples_.push_back(samples_of(term));
  terms_.push_back(term);
  equals_.push_back(index);
  return by_term_[term] = index;
}

uint32_t Symbols::add(const Term& term) {
  if (const auto known = by_term_.find(term); known != by_term_.end()) return known->second;
  const uint32_t index = append(term);
  if (std::get<0>(term) == Operator::input) {
    by_samples_.emplace(samples_[index], index);
  } else if (!is_constant(index)) {
    simplify(index);
  }
  return index;
}

void Symbols::simplify(uint32_t term) {
  const auto [values, is_real] = samples_[term];
  if (std::ranges::count(values, values[0]) == std::ssize(values)) {
    record(term, term_of(constant(values[0], is_real)), false, true);
  } else {
    record(term, representative(by_samples_.emplace(samples_[term], term).first->second), false, true);
  }
}

uint32_t Symbols::term_of(const Symbolic& number) {
  if (number.symbols.get() == this) return representative(number.term);
  return add({number.is_real ? Operator::real : Operator::integer, number.bits, 0});
}

uint32_t Symbols::representative(uint32_t term) const {
  while (equals_.at(term) != term) term = equals_[term];
  return term;
}

bool Symbols::is_constant(uint32_t term) const {
  const Operator op = std::get<0>(terms_[term]);
  return op == Operator::integer || op == Operator::real;
}

void Symbols::record(uint32_t a, uint32_t b, bool is_less, bool answer) {
  if (a == b || (is_constant(a) && is_constant(b)) || conditions_.contains({a, b, is_less, answer})) return;
  require(!is_sealed_, "a size was compared after its plan was made");
  conditions_.emplace(a, b, is_less, answer);
  if (is_less || !answer || samples_[a].second != samples_[b].second) return;
  if (is_constant(a) || (!is_constant(b) && a < b)) std::swap(a, b);
  equals_[a] = b;
  if (std::get<0>(terms_[a]) != Operator::input) return;
  // What came of that input may now be simpler.
  for (uint32_t later = a + 1; later < terms_.size(); ++later) {
    if (equals_[later] != later || std::get<0>(terms_[later]) <= Operator::real) continue;
    const Samples samples = samples_of(terms_[later]);
    if (samples == samples_[later]) continue;
    samples_[later] = samples;
    simplify(later);
  }
}

std::optional<std::vector<Symbolic>> Symbols::evaluate(const Shape& inputs) const {
  if (inputs.size() != inputs_.size()) return std::nullopt;
  std::vector<Symbolic> values;
  std::vector<bool> varies(inputs.size());
  values.reserve(terms_.size());
  for (const auto& [op, a, b] : terms_) {
    if (op == Operator::input) varies[a] = true;
    const Outcome value = op == Operator::input  ? current(inputs[a])
                          : op <= Operator::real ? constant(a, op == Operator::real)
                                                 : compute(op, values[a], values[b]);
    if (!value) return std::nullopt;
    values.push_back(*value);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!varies[i] && inputs[i].bits != inputs_[i]) return std::nullopt;
  }
  for (const auto& [a, b, is_less, answer] : conditions_) {
    if (compare(values[a], values[b], is_less) != answer) return std::nullopt;
  }
  if (std::ranges::none_of(inputs, [](const Size& size) { return size.symbols != nullptr; })) return values;
  for (size_t i = 0; i < terms_.size(); ++i) {
    const auto [op, a, b] = terms_[i];
    const uint32_t same = representative(i);
    if (same < i || is_constant(same)) {
      values[i] = values[same];
    } else {
      values[i] = op == Operator::input ? inputs[a] : apply(op, values[a], values[b]);
    }
  }
  return values;
}

}  // namespace meshfuser
