#include "ir/fusion.h"

#include <algorithm>

namespace meshfuser {
namespace {

constexpr const char* kDataTypeNames[] = {"f64", "f32",  "f16",    "bf16",   "i64",    "i32",    "bool",
                                          "c64", "c128", "f8e4m3", "f8e5m2", "f8e8m0", "f4e2m1", "f4e2m1x2",
                                          "u64", "i8",   "i16",    "u8",     "index",  "null",   "c32"};
static_assert(std::size(kDataTypeNames) == static_cast<size_t>(DataType::ComplexHalf) + 1);

std::string declare(const Val& val) {
  const bool scheduled = !val.is_scalar && val.domain.loop() != val.domain.logical();
  return str(val.name, ": ", val.type(), scheduled ? " loop " + val.domain.to_string() : "");
}

}  // namespace

Shape Val::shape() const {
  Shape shape;
  for (const auto& axis : domain.logical()) {
    if (axis->type != IterType::reduction) shape.push_back(axis->extent);
  }
  return shape;
}

std::vector<bool> Val::broadcast() const {
  std::vector<bool> flags;
  for (const auto& axis : domain.logical()) {
    if (axis->type != IterType::reduction) flags.push_back(axis->type == IterType::broadcast);
  }
  return flags;
}

std::string Val::type() const {
  return kDataTypeNames[static_cast<int>(dtype)] + (is_scalar ? "" : layout.to_string(shape()));
}

Val& Fusion::add_tensor(DataType dtype, TensorDomain domain, std::string name) {
  return vals_.emplace_back(
      Val{this, vals_.size(), std::move(name), dtype, false, std::nullopt, std::move(domain)});
}

Val& Fusion::add_scalar(DataType dtype, std::optional<Number> value, std::string name) {
  return vals_.emplace_back(Val{this, vals_.size(), std::move(name), dtype, true, value});
}

void Fusion::require_own(const Val* val) const {
  require(val && val->fusion == this, val ? val->name : "None", " belongs to another FusionDefinition");
}

Expr& Fusion::add_expr(std::any call, std::vector<Val*> inputs, std::vector<Val*> outputs, bool has_effect) {
  for (const Val* input : inputs) require_own(input);
  for (const Val* output : outputs) {
    require_own(output);
    require(!output->definition && output->uses.empty(), output->name, " is already defined or used");
  }
  Expr& expr =
      exprs_.emplace_back(Expr{this, std::move(call), std::move(inputs), std::move(outputs), has_effect});
  for (Val* input : expr.inputs) {
    if (input->uses.empty() || input->uses.back() != &expr) input->uses.push_back(&expr);
  }
  for (Val* output : expr.outputs) output->definition = &expr;
  return expr;
}

void Fusion::add_input(Val& val) {
  require_own(&val);
  inputs_.push_back(&val);
}

void Fusion::add_output(Val& val, Val* alias) {
  require_own(&val);
  if (alias) {
    require(std::ranges::count(inputs_, alias) > 0, "an output can only be written into an input, which ",
            alias->name, " is not");
    require(std::ranges::count(aliases_, alias) == 0, "two outputs are written into ", alias->name);
  }
  outputs_.push_back(&val);
  aliases_.push_back(alias);
}

std::vector<Expr*> Fusion::live_exprs() {
  std::vector<bool> needed(vals_.size());
  for (const Val* output : outputs_) needed[output->id] = true;
  std::vector<Expr*> live;
  for (auto expr = exprs_.rbegin(); expr != exprs_.rend(); ++expr) {
    const auto is_needed = [&](const Val* val) { return needed[val->id]; };
    if (!expr->has_effect && std::ranges::none_of(expr->outputs, is_needed)) continue;
    for (const Val* input : expr->inputs) needed[input->id] = true;
    live.push_back(&*expr);
  }
  std::ranges::reverse(live);
  return live;
}

std::string Fusion::to_string(const std::function<std::string(const Expr&)>& describe) {
  std::vector<std::string> lines, results;
  for (const Val* input : inputs_) lines.push_back(declare(*input) + " = input");
  for (const Expr* expr : live_exprs()) {
    std::vector<std::string> outputs;
    for (const Val* output : expr->outputs) outputs.push_back(declare(*output));
    lines.push_back(str(join(outputs), " = ", describe(*expr)));
  }
  for (size_t i = 0; i < outputs_.size(); ++i) {
    if (aliases_[i]) {
      lines.push_back(str(aliases_[i]->name, " <- ", outputs_[i]->name));
    } else {
      results.push_back(outputs_[i]->name);
    }
  }
  lines.push_back("return " + join(results));
  return join(lines, "\n");
}

}  // namespace meshfuser
