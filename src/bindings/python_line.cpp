#include <string_view>
#include <unordered_map>

#include "bindings/bindings.h"

namespace py = pybind11;

namespace plait {
namespace {

enum class Owner : uint8_t { framework, library, user };

// Guarded by the GIL.
class LineFinder {
 public:
  LineFinder() {
    for (const char* name : {"torch", "plait"}) {
      for (const py::handle folder : py::module_::import(name).attr("__path__")) {
        frameworks_.push_back(folder.cast<std::string>() + "/");
      }
    }
    const py::object path = py::module_::import("sysconfig").attr("get_path");
    for (const char* name : {"stdlib", "purelib", "platlib"})
      libraries_.push_back(path(name).cast<std::string>() + "/");
  }

  Location find() {
    if (codes_.size() > kMaxCodes) codes_.clear();
    Location in_library = Location::unknown;
    auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (frame) {
      auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
      Code& code = code_of(raw);
      if (code.owner == Owner::user) return line_of(code, raw);
      if (code.owner == Owner::library && in_library == Location::unknown) in_library = line_of(code, raw);
      frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
    }
    return in_library;
  }

 private:
  static constexpr size_t kMaxCodes = 1 << 14;

  struct Code {
    // Keeps its address from being reused.
    py::object object;
    std::string file;
    Owner owner = Owner::user;
    // By offset in the bytecode.
    std::unordered_map<int, Location> lines;
  };

  Code& code_of(PyFrameObject* frame) {
    auto object = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    const auto [entry, added] = codes_.try_emplace(object.ptr());
    Code& code = entry->second;
    if (!added) return code;
    code.file = object.attr("co_filename").attr("encode")("utf-8", "replace").cast<std::string>();
    code.object = std::move(object);
    const auto holds_file = [&](const std::string& folder) { return code.file.starts_with(folder); };
    if (std::ranges::any_of(libraries_, holds_file) || code.file.starts_with("<frozen "))
      code.owner = Owner::library;
    // The trainer is a user of the engine like any other.
    const auto is_trainer = [&](const std::string& folder) { return holds_file(folder + "trainer/"); };
    if (std::ranges::any_of(frameworks_, holds_file))
      code.owner = std::ranges::any_of(frameworks_, is_trainer) ? Owner::user : Owner::framework;
    return code;
  }

  static Location line_of(Code& code, PyFrameObject* frame) {
    const auto [entry, added] = code.lines.try_emplace(PyFrame_GetLasti(frame));
    if (added) entry->second = intern_location(code.file, PyFrame_GetLineNumber(frame));
    return entry->second;
  }

  std::vector<std::string> frameworks_;
  std::vector<std::string> libraries_;
  std::unordered_map<PyObject*, Code> codes_;
};

LineFinder* finder = nullptr;

}  // namespace

void prepare_python_lines() { finder = new LineFinder; }

Location current_python_line() {
  if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) return Location::unknown;
  const py::gil_scoped_acquire gil;
  return finder->find();
}

}  // namespace plait
