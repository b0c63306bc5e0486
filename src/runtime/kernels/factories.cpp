#include "ir/ops.h"
#include "runtime/backend.h"

namespace plait {
namespace {

void full(Frame& frame) {
  frame.results[0] = frame.new_result().fill_(frame.number(frame.node.call->find("value")->value).toScalar());
}

void arange(Frame& frame) {
  const Op op(frame.program, frame.node);
  const c10::Scalar start = frame.number(op.attribute("start")).toScalar();
  const c10::Scalar step = frame.number(op.attribute("step")).toScalar();
  const at::Tensor result = frame.new_result();
  const at::Tensor indices = frame.indices(frame.result_value(), 0);
  // As ATen does, an integer range rounds its start and step first.
  if (is_integral(frame.result_value().type.dtype)) {
    frame.results[0] = result.copy_(indices.mul_(step.toLong()).add_(start.toLong()));
  } else {
    frame.results[0] = result.copy_(indices.to(at::kDouble).mul_(step).add_(start));
  }
}

void random(Frame& frame) {
  const c10::IValue* numbers = frame.scalars;
  frame.results[0] =
      frame.backend.draw(frame, frame.result_value(),
                         {std::get<std::string>(frame.node.call->find("distribution")->value), frame.seed(),
                          numbers[1].toInt(), numbers[2].toScalar(), numbers[3].toScalar()});
}

void device_constant(Frame& frame) {
  frame.results[0] = frame.new_result().fill_(Op(frame.program, frame.node).integers("values")[frame.device]);
}

}  // namespace

void add_factory_kernels(KernelTable& table) {
  table[ops::kFull] = always(full);
  table[ops::kArange] = always(arange);
  table[ops::kRandom] = always(random);
  table[ops::kDeviceConstant] = always(device_constant);
}

}  // namespace plait
