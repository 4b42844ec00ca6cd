// The graph of a program. The definition, the sharded program and a rank's local program all use it.
#pragma once

#include <any>
#include <complex>
#include <deque>
#include <functional>

#include "ir/domain.h"

namespace meshfuser {

enum class DataType {
  Double,
  Float,
  Half,
  BFloat16,
  Int,
  Int32,
  Bool,
  ComplexFloat,
  ComplexDouble,
  Float8_e4m3fn,
  Float8_e5m2,
  Float8_e8m0fnu,
  Float4_e2m1fn,
  Float4_e2m1fn_x2,
  UInt64,
  Char,
  Short,
  Byte,
  Index,
  Null,
  ComplexHalf,
};

using Number = std::variant<Symbol, bool, int64_t, double, std::complex<double>>;

class Fusion;
struct Expr;

// A tensor or a scalar.
struct Val {
  Fusion* fusion;
  size_t id;
  std::string name;
  DataType dtype;
  bool is_scalar;
  std::optional<Number> value;  // of a constant
  TensorDomain domain;
  Layout layout;  // in a definition, only the mesh: the cuts wait in `domain` for the sizes
  Expr* definition = nullptr;
  std::vector<Expr*> uses;

  // These two leave out the reduction axes.
  Shape shape() const;
  std::vector<bool> broadcast() const;
  // For example "f32[8@x, 4]".
  std::string type() const;
};

// One application of an op. What the op is, only Python knows.
struct Expr {
  Fusion* fusion;
  std::any call;
  std::vector<Val*> inputs, outputs;
  bool has_effect;  // it runs even if no output needs it
};

// Owns its values and expressions, which never move. Expressions are in topological order.
class Fusion : public std::enable_shared_from_this<Fusion> {
 public:
  Fusion() = default;
  Fusion(const Fusion&) = delete;

  Val& add_tensor(DataType dtype, TensorDomain domain, std::string name);
  Val& add_scalar(DataType dtype, std::optional<Number> value, std::string name);
  Expr& add_expr(std::any call, std::vector<Val*> inputs, std::vector<Val*> outputs, bool has_effect);
  void add_input(Val& val);
  // With `alias`, the value is written into that input instead of being returned.
  void add_output(Val& val, Val* alias);

  std::deque<Val>& vals() { return vals_; }
  std::deque<Expr>& exprs() { return exprs_; }
  const std::vector<Val*>& inputs() const { return inputs_; }
  const std::vector<Val*>& outputs() const { return outputs_; }
  const std::vector<Val*>& aliases() const { return aliases_; }
  // The expressions that some output or effect needs.
  std::vector<Expr*> live_exprs();

  std::string to_string(const std::function<std::string(const Expr&)>& describe);

 private:
  void require_own(const Val* val) const;

  std::deque<Val> vals_;
  std::deque<Expr> exprs_;
  std::vector<Val*> inputs_, outputs_, aliases_;
};

}  // namespace meshfuser
