#include "runtime/bound.h"

#include "ir/base.h"
#include "runtime/guards.h"

namespace meshfuser {

BoundProgram::BoundProgram(Signer signer, nb::tuple arguments, nb::tuple captured, nb::object program,
                           std::optional<Company> company, nb::callable finish)
    : signer_(std::move(signer)),
      program_(program),
      native_(nb::isinstance<Program>(program) ? nb::cast<const Program*>(program) : nullptr),
      company_(std::move(company)),
      finish_(finish) {
  require(signer_.add(arguments, expected_) && signer_.add(captured, expected_),
          "a bound program takes tensors alone");
  expected_.shards.clear();
}

nb::object BoundProgram::call(nb::tuple conditions, nb::tuple captured, nb::tuple arguments) const {
  if (!first_change(conditions).is_none()) return nb::none();
  Signature found;
  try {
    if (!signer_.add(arguments, found) || !signer_.add(captured, found)) return nb::none();
  } catch (const std::exception&) {
    return nb::none();  // the usual way raises it again, and tells the other ranks
  }
  if (!found.matches(expected_)) return nb::none();
  const auto run = [&] {
    if (!native_) return nb::cast<nb::list>(program_(as_list(found.shards)));
    return native_->run_on(std::move(found.shards), std::move(found.addresses), nb::none());
  };
  if (!company_) return finish_(*run());

  if (!company_->try_to_lock().is(Py_True)) return nb::none();
  nb::list outputs;
  try {
    company_->start_check(as_list(found.shards));
    outputs = run();
  } catch (const std::exception& error) {
    const auto* raised = dynamic_cast<const nb::python_error*>(&error);
    company_->on_error(raised ? nb::borrow(raised->value()) : nb::handle(PyExc_RuntimeError)(error.what()));
    throw;
  }
  company_->unlock();
  return finish_(*outputs);
}

}  // namespace meshfuser
