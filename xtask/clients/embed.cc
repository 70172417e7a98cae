// MiniLM through ONNX Runtime's C++ header, with its output bound to the program's own memory.

#include <onnxruntime_cxx_api.h>

#include <chrono>
#include <cstdio>
#include <numeric>

constexpr int64_t TOKENS = 32, WIDTH = 384;

int main(int, char** arguments) {
  Ort::Env env;
  Ort::Session session(env, (std::string(arguments[1]) + "/onnx/model.onnx").c_str(), Ort::SessionOptions{});
  auto cpu = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  int64_t shape[] = {1, TOKENS, WIDTH};
  std::vector<int64_t> ids(TOKENS), mask(TOKENS, 1), types(TOKENS);
  std::iota(ids.begin(), ids.end(), 2000);
  std::vector<float> states(TOKENS * WIDTH);

  Ort::IoBinding binding(session);
  for (auto [name, row] : {std::pair{"input_ids", &ids}, {"attention_mask", &mask}, {"token_type_ids", &types}}) {
    binding.BindInput(name, Ort::Value::CreateTensor(cpu, row->data(), row->size(), shape, 2));
  }
  binding.BindOutput("last_hidden_state", Ort::Value::CreateTensor(cpu, states.data(), states.size(), shape, 3));

  std::chrono::duration<double> quickest = std::chrono::hours(1);
  for (int run = 0; run < 10; run++) {
    auto start = std::chrono::steady_clock::now();
    session.Run(Ort::RunOptions{}, binding);
    quickest = std::min<decltype(quickest)>(quickest, std::chrono::steady_clock::now() - start);
  }
  printf("%f", quickest.count());
  for (float state : states) printf(" %g", state);
}
