// NVRTC's functions. They compile a kernel's text after the shim, with the compiler that built the mock.
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <sstream>

#include "cubin.h"
#include "shim.h"

namespace mock {
namespace {

// The values of nvrtcResult.
constexpr int kSuccess = 0;
constexpr int kInvalidOption = 5;
constexpr int kCompilationFailed = 6;

constexpr std::array kFlags{"-std=c++17",
                            "-O0",
                            "-w",
                            "-pipe",
                            "-shared",
                            "-fPIC",
                            "-nostdinc",
                            "-nostdlib",
                            "-s",
                            "-fvisibility=hidden",
                            "-ffp-contract=off",
                            "-fno-math-errno",
                            "-fno-strict-aliasing",
                            "-fno-exceptions",
                            "-fno-rtti",
                            "-fno-asynchronous-unwind-tables"};

struct Program {
  std::string text;
  std::string log{};
  std::string cubin{};
};

std::string contents(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

// A grid constant is one object for all threads, so it is passed by reference.
std::string with_references(std::string text) {
  const std::string_view word = "__grid_constant__ ";
  for (size_t at = text.find(word); at != std::string::npos; at = text.find(word, at)) {
    text.erase(at, word.size());
    text.insert(text.find(' ', at), "&");
  }
  return text;
}

// For each `__global__ void [__launch_bounds__(bounds)] name(`.
std::string descriptions(const std::string& text) {
  std::ostringstream out;
  for (size_t at = text.find("__global__"); at != std::string::npos; at = text.find("__global__", at)) {
    const auto next_name = [&] {
      at = text.find('(', at + 1);
      const size_t start = text.find_last_of(" \n", at) + 1;
      return text.substr(start, at - start);
    };
    std::string name = next_name();
    std::string bounds = "()";
    if (name == "__launch_bounds__") {
      bounds = text.substr(at, text.find(')', at) + 1 - at);
      name = next_name();
    }
    out << "\nextern \"C\" __attribute__((visibility(\"default\"))) const mock::Kernel " << kKernelPrefix << name
        << " = mock::describe<" << name << ">" << bounds << ";\n";
  }
  return out.str();
}

bool run_compiler(const std::string& source, const std::string& object, const std::string& log) {
  std::vector<const char*> command{MOCK_COMPILER};
  command.insert(command.end(), kFlags.begin(), kFlags.end());
  command.insert(command.end(), {source.c_str(), "-o", object.c_str(), nullptr});
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, S_IRUSR | S_IWUSR);
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, command[0], &actions, nullptr, const_cast<char**>(command.data()), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail(std::string("cannot run ") + command[0] + ": " + std::strerror(error));
  int status = 0;
  return TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child && status == 0;
}

int give_size(size_t bytes, size_t* size) {
  *size = bytes;
  return kSuccess;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// It is part of the key of plait's cache, so it changes with whatever changes a CUBIN.
int nvrtcVersion(int* major, int* minor) {
  std::string recipe = std::string(kShim) + __VERSION__;
  for (const char* flag : kFlags) recipe += flag;
  *major = 0;
  *minor = static_cast<int>(std::hash<std::string>()(recipe) % 1'000'000'000);
  return kSuccess;
}

int nvrtcCreateProgram(void** program, const char* text, const char* /*name*/, int /*header_count*/,
                       const char* const* /*headers*/, const char* const* /*header_names*/) {
  *program = new Program{text};
  return kSuccess;
}

int nvrtcDestroyProgram(void** program) {
  delete static_cast<Program*>(*program);
  *program = nullptr;
  return kSuccess;
}

int nvrtcCompileProgram(void* handle, int option_count, const char* const* options) {
  Program& program = *static_cast<Program*>(handle);
  CubinHeader header;
  const std::string_view target = "--gpu-architecture=sm_";
  for (int i = 0; i < option_count; ++i) {
    if (std::string_view(options[i]).starts_with(target))
      header.architecture = std::strtoul(options[i] + target.size(), nullptr, 10);
  }
  if (header.architecture == 0) {
    program.log = "a CUBIN needs --gpu-architecture=sm_<number>";
    return kInvalidOption;
  }
  const ScratchFolder folder;
  std::ofstream(folder.file("kernel.cpp")) << kShim << "#line 1 \"kernel.cu\"\n"
                                           << with_references(program.text) << descriptions(program.text);
  const bool has_compiled = run_compiler(folder.file("kernel.cpp"), folder.file("kernel.so"), folder.file("log"));
  program.log = contents(folder.file("log"));
  if (!has_compiled) return kCompilationFailed;
  const std::string object = contents(folder.file("kernel.so"));
  header.object_bytes = object.size();
  program.cubin = std::string(reinterpret_cast<const char*>(&header), sizeof(header)) + object;
  return kSuccess;
}

int nvrtcGetProgramLogSize(void* program, size_t* size) {
  return give_size(static_cast<Program*>(program)->log.size() + 1, size);
}

int nvrtcGetProgramLog(void* program, char* log) {
  const std::string& text = static_cast<Program*>(program)->log;
  std::memcpy(log, text.c_str(), text.size() + 1);
  return kSuccess;
}

int nvrtcGetCUBINSize(void* program, size_t* size) {
  return give_size(static_cast<Program*>(program)->cubin.size(), size);
}

int nvrtcGetCUBIN(void* program, char* cubin) {
  static_cast<Program*>(program)->cubin.copy(cubin, std::string::npos);
  return kSuccess;
}
}
#pragma GCC visibility pop

}  // namespace mock
