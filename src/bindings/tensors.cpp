#include "api/annotations.h"
#include "api/separate.h"
#include "bindings/bindings.h"
#include "bindings/released.h"
#include "plait/plait.h"

template <>
struct pybind11::detail::type_caster<plait::DeviceGroups> : list_caster<plait::DeviceGroups, plait::Shape> {};

namespace py = pybind11;

namespace plait {
namespace {

auto shards_of(const at::Tensor& tensor, ShardData wanted) {
  std::vector<std::tuple<std::optional<at::Tensor>, std::vector<std::pair<int64_t, int64_t>>, int64_t, int64_t>>
      shards;
  for (const LocalShard& shard : local_shards(tensor, wanted)) {
    std::vector<std::pair<int64_t, int64_t>> box;
    for (const Range& range : shard.indices) box.emplace_back(range.start, range.stop);
    shards.emplace_back(shard.data.defined() ? std::optional(shard.data) : std::nullopt, box, shard.device,
                        shard.replica_id);
  }
  return shards;
}

}  // namespace

void bind_tensors(py::module_& module) {
  module.def("mark_sharding", released(mark_sharding));
  module.def("mark_sharding_with_gradients", released(mark_sharding_with_gradients));
  module.def("clear_sharding", released(clear_sharding));
  module.def("is_annotated", released(is_annotated));
  module.def("has_content", released(has_content));
  module.def("shard_parameter", released(shard_parameter));
  module.def("fsdp_data_axes", fsdp_data_axes);
  module.def("have_own_rows", have_own_rows);
  module.def("hint", released(hint));
  module.def("with_hint", released(with_hint));
  module.def("shard_batch", released(shard_batch));
  module.def("sharding_of", released<std::optional<Sharding>, const at::Tensor&>(sharding_of));
  py::enum_<ShardData>(module, "ShardData")
      .value("all", ShardData::all)
      .value("first_replicas", ShardData::first_replicas)
      .value("none", ShardData::none);
  module.def("write_local_shards", released(write_local_shards));
  module.def("from_minibatch", released(from_minibatch));
  module.def("local_shards", released(shards_of));
  module.def("from_local_shards", released(from_local_shards));
  module.def("picture_of_tensor", released<Picture, const at::Tensor&, PictureOptions>(picture_of));
  module.def("picture_of_text", released<Picture, const std::string&, const PictureOptions&>(picture_of));

  module.def("separate_processes", released<void>(separate_processes));
  module.def("are_processes_separate", released(are_processes_separate));
  module.def("average_gradient", released(average_gradient));
  module.def("fingerprint_of_content", released(fingerprint_of_content));

  module.def("is_per_device", released(is_per_device));
  module.def("to_per_device", released(enable_manual_sharding));
  module.def("from_per_device", released(disable_manual_sharding));
  module.def("call_per_device", [](const py::function& body, const std::vector<at::Tensor>& arguments) {
    const auto enter =
        +[](const std::vector<at::Tensor>& shards) { return std::make_unique<PerDeviceRegion>(shards); };
    const auto region = released(enter)(arguments);
    return body();
  });
  module.def("all_gather", released(all_gather));
  module.def("all_reduce", released(all_reduce));
  module.def("reduce_scatter", released(reduce_scatter));
  module.def("all_to_all", released(all_to_all));
  module.def("collective_permute", released(collective_permute));
  module.def("axis_index", released(axis_index));
}

}  // namespace plait
