#include "runtime/shortcut.h"

#include "ir/base.h"

namespace meshfuser {

Shortcut::Shortcut(Signer signer, nb::tuple arguments, nb::tuple captured, const Program& program,
                   std::optional<Company> company, nb::callable finish)
    : signer_(std::move(signer)), program_(program), company_(std::move(company)), finish_(finish) {
  require(signer_.add(arguments, expected_) && signer_.add(captured, expected_),
          "a shortcut takes tensors alone");
  expected_.shards.clear();
}

nb::object Shortcut::call(nb::tuple conditions, nb::tuple captured, nb::tuple arguments) const {
  Signature found;
  const bool fits = signer_.add(arguments, found) && signer_.add(captured, found) && found.matches(expected_);
  if (!fits || !unchanged(conditions)) return nb::none();
  const auto run = [&] {
    return program_.run_on(std::move(found.shards), std::move(found.addresses), nb::none());
  };
  if (!company_) return finish_(run()[0]);

  if (!company_->try_to_lock().is(Py_True)) return nb::none();
  nb::list outputs;
  try {
    company_->start_check();
    outputs = run();
  } catch (const std::exception& error) {
    const auto* raised = dynamic_cast<const nb::python_error*>(&error);
    company_->on_error(raised ? nb::borrow(raised->value()) : nb::handle(PyExc_RuntimeError)(error.what()));
    throw;
  }
  company_->unlock();
  return finish_(outputs[0]);
}

}  // namespace meshfuser
