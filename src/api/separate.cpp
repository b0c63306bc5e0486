#include "api/separate.h"

#include "api/annotations.h"
#include "api/runtime.h"
#include "base/hash.h"
#include "device/record/recorder.h"

namespace plait {

void separate_processes() {
  if (topology().process_count > 1) Engine::get().separate_processes();
}

bool are_processes_separate() { return !Engine::get().process_axes().empty(); }

at::Tensor average_gradient(const at::Tensor& parameter, int64_t number, const at::Tensor& gradient) {
  check_on_device(gradient, "average_gradient");
  const TensorType type = type_of(gradient);
  const Axes processes = topology().process_axes();
  at::Tensor sum;
  {
    Recorder recorder;
    ConstraintPtr wanted = Recorder::annotation_of(parameter);
    if (!wanted) wanted = std::make_shared<Constraint>(Sharding::replicated(type.rank()));
    const auto own = std::make_shared<Constraint>(without(wanted->sharding, processes));
    auto partial = std::make_shared<Constraint>(Constraint{own->sharding, {}, /*open=*/true});
    partial->sharding.partial = processes;
    Key details;
    append_key(details, *partial);
    const SignaturePtr signature =
        recorder.signatures().own(ops::kSumProcesses, {&type}, type, details, [&](Signature& made) {
          made.constraint = partial;
          return ops::unary(ops::kSumProcesses);
        });
    const LazyPtr added = recorder.apply(signature, {recorder.constrain(recorder.read(gradient), own)});
    recorder.set_fingerprint(mix(signature->id, number));
    sum = new_tensor(signature->results[0], recorder.constrain(added, wanted));
  }
  return sum.div(topology().process_count);
}

uint64_t fingerprint_of_content(const at::Tensor& tensor) {
  check_on_device(tensor, "fingerprint_of_content");
  const Recorder lock;
  const LazyPtr& value = cell_of(tensor).content().value;
  return value ? value->fingerprint : 0;
}

}  // namespace plait
