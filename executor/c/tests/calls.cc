// Drives a library with ONNX Runtime's interface through good and bad calls, and prints all that comes back.
//
// `calls LIBRARY` must print the same for Oarlock's library as for the real one. `calls LIBRARY own` makes the calls on
// which the two differ, such as those that crash the real one, and checks them itself. `cargo xtask test --c` does both.

#include <dlfcn.h>

#include <algorithm>
#include <fstream>
#include <future>
#include <iterator>
#include <thread>

#include "transcript.h"

constexpr auto FLOAT = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;

static std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

static OrtSessionOptions* new_options() {
  OrtSessionOptions* options;
  MUST(CreateSessionOptions(&options));
  MUST(SetIntraOpNumThreads(options, 2));
  return options;
}

static void statuses_and_memory() {
  OrtStatus* status = api->CreateStatus(ORT_NO_MODEL, "mine");
  printf("%d %s\n", api->GetErrorCode(status), api->GetErrorMessage(status));
  api->ReleaseStatus(status);
  api->ReleaseValue(nullptr);
  api->ReleaseSession(nullptr);

  const OrtMemoryInfo* own;
  OrtMemoryInfo *gpu, *unknown;
  MUST(AllocatorGetInfo(allocator, &own));
  MUST(CreateMemoryInfo("Cuda", OrtArenaAllocator, 1, OrtMemTypeCPUOutput, &gpu));
  TRY(CreateMemoryInfo("Abacus", OrtArenaAllocator, 0, OrtMemTypeDefault, &unknown));
  for (const OrtMemoryInfo* info : {own, static_cast<const OrtMemoryInfo*>(cpu), static_cast<const OrtMemoryInfo*>(gpu)}) {
    const char* name;
    int id, comparison;
    OrtMemType memory;
    OrtAllocatorType kind;
    OrtMemoryInfoDeviceType device;
    MUST(MemoryInfoGetName(info, &name));
    MUST(MemoryInfoGetId(info, &id));
    MUST(MemoryInfoGetMemType(info, &memory));
    MUST(MemoryInfoGetType(info, &kind));
    MUST(CompareMemoryInfo(info, own, &comparison));
    api->MemoryInfoGetDeviceType(info, &device);
    printf("memory %s %d %d %d %d %d\n", name, id, memory, kind, device, comparison);
  }
  api->ReleaseMemoryInfo(gpu);

  for (size_t size : {0, 100}) {
    void* block;
    MUST(AllocatorAlloc(allocator, size, &block));
    printf("block of %zu: null %d, aligned %d\n", size, !block, reinterpret_cast<uintptr_t>(block) % 64 == 0);
    MUST(AllocatorFree(allocator, block));
  }

  char** providers;
  int count;
  MUST(GetAvailableProviders(&providers, &count));
  printf("last provider %s, training %d\n", providers[count - 1], api->GetTrainingApi(ORT_API_VERSION) != nullptr);
  MUST(ReleaseAvailableProviders(providers, count));
}

static void options_and_pairs() {
  OrtSessionOptions *options = new_options(), *clone;
  TRY(SetSessionGraphOptimizationLevel(options, static_cast<GraphOptimizationLevel>(3)));
  TRY(SetSessionGraphOptimizationLevel(options, static_cast<GraphOptimizationLevel>(7)));
  TRY(SetSessionExecutionMode(options, ORT_PARALLEL));
  TRY(DisableCpuMemArena(options));
  TRY(SessionOptionsAppendExecutionProvider(options, "Abacus", nullptr, nullptr, 0));
  TRY(AddSessionConfigEntry(options, "", "1"));
  TRY(AddSessionConfigEntry(options, "session.set_denormal_as_zero", "0"));
  TRY(AddSessionConfigEntry(options, "unheard.of", "value"));
  MUST(CloneSessionOptions(options, &clone));
  api->ReleaseSessionOptions(options);

  int has;
  char text[8];
  size_t size = 0;
  MUST(HasSessionConfigEntry(clone, "unheard.of", &has));
  TRY(GetSessionConfigEntry(clone, "other", text, &size));
  TRY(GetSessionConfigEntry(clone, "unheard.of", nullptr, &size));
  printf("has %d, needs %zu\n", has, size--);
  TRY(GetSessionConfigEntry(clone, "unheard.of", text, &size));
  TRY(GetSessionConfigEntry(clone, "unheard.of", text, &size));
  puts(text);

  OrtKeyValuePairs* pairs;
  const char *const *keys, *const *values;
  MUST(GetSessionOptionsConfigEntries(clone, &pairs));
  api->AddKeyValuePair(pairs, "unheard.of", "replaced");
  api->RemoveKeyValuePair(pairs, "session.set_denormal_as_zero");
  api->GetKeyValuePairs(pairs, &keys, &values, &size);
  printf("%zu pairs: %s=%s, other %d\n", size, keys[0], values[0], api->GetKeyValue(pairs, "other") != nullptr);
  api->ReleaseKeyValuePairs(pairs);
  api->ReleaseSessionOptions(clone);

  OrtRunOptions* run_options;
  const char* tag;
  int severity, verbosity;
  MUST(CreateRunOptions(&run_options));
  MUST(RunOptionsSetRunTag(run_options, "tagged"));
  MUST(RunOptionsSetRunLogVerbosityLevel(run_options, 3));
  MUST(AddRunConfigEntry(run_options, "key", "value"));
  MUST(RunOptionsGetRunTag(run_options, &tag));
  MUST(RunOptionsGetRunLogSeverityLevel(run_options, &severity));
  MUST(RunOptionsGetRunLogVerbosityLevel(run_options, &verbosity));
  printf("run options %s %d %d %s\n", tag, severity, verbosity, api->GetRunConfigEntry(run_options, "key"));
  api->ReleaseRunOptions(run_options);
}

static void tensors() {
  float elements[7] = {1, 2, 3, 4, 5, 6, 7};
  int64_t shape[] = {2, 3}, negative[] = {-1}, inside[] = {1, 1}, outside[] = {1, 3};
  OrtValue* value = nullptr;
  void* element;
  TRY(CreateTensorWithDataAsOrtValue(cpu, elements, 23, shape, 2, FLOAT, &value));
  TRY(CreateTensorWithDataAsOrtValue(cpu, elements, 28, negative, 1, FLOAT, &value));
  TRY(CreateTensorAsOrtValue(allocator, negative, 1, FLOAT, &value));
  TRY(CreateTensorAsOrtValue(allocator, shape, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED, &value));
  TRY(CreateTensorWithDataAsOrtValue(cpu, elements, 28, shape, 2, FLOAT, &value));
  TRY(TensorAt(value, outside, 2, &element));
  TRY(TensorAt(value, inside, 1, &element));
  TRY(TensorAt(value, inside, 2, &element));
  printf("borrowed %d, element %g\n", data_of(value) == elements, *static_cast<float*>(element));
  size_t size;
  TRY(GetValueCount(value, &size));
  TRY(GetStringTensorDataLength(value, &size));

  ONNXTensorElementDataType type;
  const int64_t* sizes;
  MUST(GetTensorElementTypeAndShapeDataReference(value, &type, &sizes, &size));
  printf("type %d, rank %zu, last %ld\n", type, size, static_cast<long>(sizes[1]));
  Values others = {borrow(nullptr, {0, 3}), floats({}, {9})};
  for (OrtValue* other : others) show("tensor", other);
  release(others);
  release({value});

  Counting counting;
  OrtValue* adopted;
  MUST(CreateTensorAsOrtValue(&counting, shape, 2, FLOAT, &value));
  MUST(CreateTensorWithDataAndDeleterAsOrtValue(&counting, counting.Alloc(&counting, 24), 24, shape, 2, FLOAT, &adopted));
  printf("blocks held %d", counting.live);
  release({value, adopted});
  printf(", then %d\n", counting.live);

  OrtTensorTypeAndShapeInfo* info;
  const char* names[] = {"rows", ""};
  int64_t varying[] = {-1, 4};
  MUST(CreateTensorTypeAndShapeInfo(&info));
  MUST(SetTensorElementType(info, FLOAT));
  MUST(SetDimensions(info, varying, 2));
  MUST(SetSymbolicDimensions(info, names, 2));
  show("made", info);
  TRY(GetTensorShapeElementCount(info, &size));
  api->ReleaseTensorTypeAndShapeInfo(info);
}

static void describe(const char* name, OrtSessionOptions* options = nullptr) {
  OrtSession* session = open_model(name, options);
  Counting counting;
  auto list = [&](const char* label, auto get_count, auto get_name, auto get_type) {
    size_t count;
    char* text;
    OrtTypeInfo* info;
    require(label, get_count(session, &count));
    for (size_t index = 0; index < count; index++) {
      require(label, get_name(session, index, &counting, &text));
      require(label, get_type(session, index, &info));
      show((label + take(text, &counting)).c_str(), info);
    }
    report("a name past the end", get_name(session, count, &counting, &text));
    report("a type past the end", get_type(session, count, &info));
  };
  list("input ", api->SessionGetInputCount, api->SessionGetInputName, api->SessionGetInputTypeInfo);
  list("output ", api->SessionGetOutputCount, api->SessionGetOutputName, api->SessionGetOutputTypeInfo);
  list("initialiser ", api->SessionGetOverridableInitializerCount, api->SessionGetOverridableInitializerName,
       api->SessionGetOverridableInitializerTypeInfo);

  OrtModelMetadata* metadata;
  MUST(SessionGetModelMetadata(session, &metadata));
  api->ReleaseSession(session);
  char *text, **keys;
  int64_t version, count;
  for (auto get : {api->ModelMetadataGetProducerName, api->ModelMetadataGetGraphName, api->ModelMetadataGetDomain,
                   api->ModelMetadataGetDescription, api->ModelMetadataGetGraphDescription}) {
    require("metadata", get(metadata, &counting, &text));
    printf("'%s' ", take(text, &counting).c_str());
  }
  MUST(ModelMetadataGetVersion(metadata, &version));
  MUST(ModelMetadataLookupCustomMetadataMap(metadata, &counting, "labels", &text));
  MUST(ModelMetadataGetCustomMetadataMapKeys(metadata, &counting, &keys, &count));
  printf("version %ld, labels %s, keys %d", static_cast<long>(version), take(text, &counting).c_str(), keys != nullptr);
  for (int64_t index = 0; index < count; index++) printf(" %s", take(keys[index], &counting).c_str());
  counting.Free(&counting, keys);
  api->ReleaseModelMetadata(metadata);
  printf(", blocks left %d\n", counting.live);
}

static void loading() {
  for (const char* name : {"missing", "garbage", "unknown"}) open_model(name);
  for (const char* name : {"arithmetic", "default", "unranked", "sequence", "zip", "optional"}) describe(name);
  OrtSessionOptions* options = new_options();
  MUST(AddFreeDimensionOverrideByName(options, "rows", 5));
  describe("arithmetic", options);
  MUST(SessionOptionsSetLoadCancellationFlag(options, true));
  open_model("arithmetic", options);
  api->ReleaseSessionOptions(options);

  OrtSession* session;
  TRY(CreateSessionFromArray(env, "no model", 8, nullptr, &session));
  std::string bytes = read_file("default.onnx");
  TRY(CreateSessionFromArray(env, bytes.data(), bytes.size(), nullptr, &session));
  std::fill(bytes.begin(), bytes.end(), '\0');
  run("with the default", session, {"x"}, {floats({2}, {1, 2})}, {"y"});
  run("overridden", session, {"x", "w"}, {floats({2}, {1, 2}), floats({2}, {30, 40})}, {"y"});
  run("with the default again", session, {"x"}, {floats({2}, {1, 2})}, {"y"});
  api->ReleaseSession(session);
}

static void supplied_weights() {
  float elements[] = {5, 6};
  OrtValue* weights = borrow(elements, {2});
  std::string external = read_file("weights/external.onnx");
  auto attempt = [&](const char* label, const std::string& model, auto supply) {
    OrtSessionOptions* options = new_options();
    OrtSession* session = nullptr;
    supply(options);
    if (report(label, api->CreateSessionFromArray(env, model.data(), model.size(), options, &session))) {
      run(label, session, {"x"}, {floats({2}, {0, 0})}, {"y"});
    }
    api->ReleaseSession(session);
    api->ReleaseSessionOptions(options);
  };
  attempt("replaced", read_file("default.onnx"), [&](OrtSessionOptions* options) {
    TRY(AddInitializer(options, "w", weights));
    TRY(AddInitializer(options, "w", weights));
    TRY(AddInitializer(options, "of_another_model", weights));
  });
  for (const char* name : {"w", "other"}) {
    attempt("external", external, [&](OrtSessionOptions* options) { MUST(AddExternalInitializers(options, &name, &weights, 1)); });
  }
  attempt("in memory", external, [&](OrtSessionOptions* options) {
    const char* location = "w.bin";
    char* contents = reinterpret_cast<char*>(elements);
    size_t length = sizeof elements;
    MUST(AddExternalInitializersFromFilesInMemory(options, &location, &contents, &length, 1));
  });
  attempt("in a folder", external, [&](OrtSessionOptions* options) {
    MUST(AddSessionConfigEntry(options, "session.model_external_initializers_file_folder_path", "weights"));
  });
  release({weights});
}

static void runs() {
  OrtSession* session = open_model("arithmetic");
  auto x = [] { return floats({2, 2}, {1, 2, 3, 4}); };
  auto y = [] { return floats({2}, {10, 20}); };
  run("both", session, {"y", "x"}, {y(), x()}, {"product", "sum"});
  run("one twice", session, {"x", "y"}, {x(), y()}, {"sum", "sum"});
  run("no rows", session, {"x", "y"}, {borrow(nullptr, {0, 2}), y()}, {"sum"});
  run("no output", session, {"x", "y"}, {x(), y()}, {});
  run("an unknown output", session, {"x", "y"}, {x(), y()}, {"other"});
  run("an unknown input", session, {"x", "other"}, {x(), y()}, {"sum"});
  run("a missing input", session, {"x"}, {x()}, {"sum"});
  run("a null input", session, {"x", "y"}, {x(), nullptr}, {"sum"});
  run("a wrong type", session, {"x", "y"}, {x(), integers({2}, {1, 2})}, {"sum"});
  run("a wrong rank", session, {"x", "y"}, {y(), y()}, {"sum"});
  run("a wrong size", session, {"x", "y"}, {x(), floats({1}, {1})}, {"sum"});

  alignas(float) char unaligned[9];
  float pair[] = {7, 8};
  memcpy(unaligned + 1, pair, sizeof pair);
  run("unaligned", session, {"x", "y"}, {x(), borrow(unaligned + 1, 8, {2}, FLOAT)}, {"sum"});

  Values inputs = {x(), y()};
  float mine[4] = {};
  for (Shape shape : {Shape{2, 2}, Shape{4, 1}, Shape{1, 2}}) {
    Values outputs = {borrow(mine, shape), nullptr};
    OrtValue* given = outputs[0];
    run_into("preallocated", session, {"x", "y"}, inputs, {"sum", "product"}, outputs);
    printf("the same value %d, in place %g, the other made %d\n", outputs[0] == given, mine[3], outputs[1] != nullptr);
    release(outputs);
  }
  Values same = {inputs[0]};
  for (int trip = 0; trip < 2; trip++) run_into("into its input", session, {"x", "y"}, inputs, {"sum"}, same);
  release(inputs);
  api->ReleaseSession(session);

  session = open_model("unranked");
  Values outputs(1);
  inputs = {y()};
  run_into("identity", session, {"x"}, inputs, {"y"}, outputs);
  api->ReleaseSession(session);
  printf("shares its input %d\n", data_of(outputs[0]) == data_of(inputs[0]));
  release(inputs);
  show("after its session", outputs[0]);
  release(outputs);

  session = open_model("fallible");
  run("good", session, {"x", "at", "shape"}, {y(), integers({1}, {1}), integers({1}, {2})}, {"found", "reshaped"});
  run("out of range", session, {"x", "at", "shape"}, {y(), integers({1}, {2}), integers({1}, {2})}, {"found"});
  run("a bad shape", session, {"x", "at", "shape"}, {y(), integers({1}, {1}), integers({1}, {3})}, {"reshaped"});
  api->ReleaseSession(session);

  session = open_model("nibbles");
  OrtValue* packed = tensor<uint8_t>(ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4, {4}, {0x2f, 0x87});
  run("four bits", session, {"x"}, {packed}, {"wide", "narrow"});
  api->ReleaseSession(session);
}

static void texts() {
  OrtValue* value = strings({3}, {"oar", "", "lock"});
  char bytes[16] = {}, *room;
  size_t offsets[3], length;
  const char* one = "one";
  TRY(FillStringTensor(value, &one, 1));
  TRY(FillStringTensorElement(value, "late", 3));
  TRY(FillStringTensorElement(value, "größe", 0));
  MUST(GetResizedStringTensorElementBuffer(value, 1, 2, &room));
  memcpy(room, "ab", 2);
  TRY(GetStringTensorElementLength(value, 3, &length));
  TRY(GetStringTensorElement(value, 3, 2, bytes));
  MUST(GetStringTensorDataLength(value, &length));
  TRY(GetStringTensorContent(value, bytes, length - 1, offsets, 3));
  TRY(GetStringTensorContent(value, bytes, length, offsets, 2));
  TRY(GetStringTensorContent(value, bytes, length, offsets, 3));
  printf("%zu bytes %s at %zu %zu %zu\n", length, bytes, offsets[0], offsets[1], offsets[2]);

  OrtSession* session = open_model("strings");
  Values outputs(1);
  for (int trip = 0; trip < 2; trip++) run_into("doubled", session, {"x"}, {value}, {"y"}, outputs);
  release({value, outputs[0]});
  api->ReleaseSession(session);
}

static void containers() {
  Values parts = {floats({1}, {1}), floats({2}, {2, 3}), integers({2}, {9, 4}), strings({2}, {"b", "a"})};
  OrtValue *sequence, *map, *part;
  TRY(CreateValue(parts.data(), 0, ONNX_TYPE_SEQUENCE, &sequence));
  TRY(CreateValue(parts.data(), 3, ONNX_TYPE_SEQUENCE, &sequence));
  TRY(CreateValue(parts.data(), 2, ONNX_TYPE_TENSOR, &sequence));
  TRY(CreateValue(parts.data(), 2, ONNX_TYPE_SEQUENCE, &sequence));
  TRY(CreateValue(parts.data(), 3, ONNX_TYPE_MAP, &map));
  TRY(CreateValue(parts.data(), 2, ONNX_TYPE_MAP, &map));
  TRY(CreateValue(parts.data() + 2, 2, ONNX_TYPE_MAP, &map));
  show("map", map);
  TRY(GetValue(map, 2, allocator, &part));
  release({map});
  Values entries = {parts[3], parts[1]};
  MUST(CreateValue(entries.data(), 2, ONNX_TYPE_MAP, &map));
  release(parts);

  OrtSession* session = open_model("sequence");
  run("a tensor for a sequence", session, {"x"}, {floats({1}, {1})}, {"y"});
  run("sequence", session, {"x"}, {sequence}, {"y"});
  api->ReleaseSession(session);

  session = open_model("zip");
  Values outputs(1);
  for (int trip = 0; trip < 2; trip++) run_into("maps", session, {"x"}, {map}, {"y"}, outputs);
  release({map, outputs[0]});
  api->ReleaseSession(session);

  session = open_model("optional");
  run("present", session, {"x"}, {floats({1}, {1})}, {"has", "y"});
  run("left out", session, {}, {}, {"has"});
  api->ReleaseSession(session);
}

static void bindings() {
  OrtSession* session = open_model("arithmetic");
  OrtIoBinding* binding;
  float x[] = {1, 2}, sum[] = {0, 0};
  Values values = {borrow(x, {1, 2}), floats({2}, {10, 20}), borrow(sum, {1, 2})};
  MUST(CreateIoBinding(session, &binding));
  MUST(BindInput(binding, "x", values[0]));
  MUST(BindInput(binding, "y", values[1]));
  TRY(RunWithBinding(session, nullptr, binding));
  MUST(BindOutputToDevice(binding, "sum", cpu));
  MUST(BindOutputToDevice(binding, "product", cpu));
  MUST(BindOutput(binding, "sum", values[2]));
  release(values);
  x[0] = 5;
  MUST(SynchronizeBoundInputs(binding));
  TRY(RunWithBinding(session, nullptr, binding));

  Counting counting;
  char* names;
  size_t *lengths, count;
  OrtValue** outputs;
  MUST(GetBoundOutputNames(binding, &counting, &names, &lengths, &count));
  printf("%zu bound: %.*s, sum %g\n", count, static_cast<int>(lengths[0] + lengths[1]), names, sum[0]);
  MUST(GetBoundOutputValues(binding, &counting, &outputs, &count));
  api->ClearBoundInputs(binding);
  TRY(RunWithBinding(session, nullptr, binding));
  api->ClearBoundOutputs(binding);
  for (size_t index = 0; index < count; index++) show("bound", outputs[index]);
  printf("in place %d, blocks %d\n", data_of(outputs[0]) == sum, counting.live);
  release({outputs[0], outputs[1]});
  for (void* block : std::vector<void*>{names, lengths, outputs}) counting.Free(&counting, block);
  MUST(GetBoundOutputValues(binding, &counting, &outputs, &count));
  printf("after clearing: %zu, null %d\n", count, !outputs);
  api->ReleaseIoBinding(binding);
  api->ReleaseSession(session);
}

static void run_later(OrtSession* session, OrtRunOptions* options, int64_t trips) {
  const char *names[] = {"trips", "x"}, *wanted = "y";
  Values inputs = {integers({}, {trips}), floats({1}, {1})};
  OrtValue* output = nullptr;
  std::promise<void> done;
  auto callback = [](void* done, OrtValue** outputs, size_t count, OrtStatus* status) {
    report("called back", status);
    for (size_t index = 0; index < count; index++) show("later", outputs[index]);
    static_cast<std::promise<void>*>(done)->set_value();
  };
  MUST(RunAsync(session, options, names, inputs.data(), 2, &wanted, 1, &output, callback, &done));
  if (trips == INT64_MAX) MUST(RunOptionsSetTerminate(options));
  done.get_future().wait();
  release(inputs);
  release({output});
}

static void threads_and_profiles() {
  OrtSessionOptions* options = new_options();
  OrtRunOptions* run_options;
  MUST(DisablePerSessionThreads(options));
  MUST(EnableProfiling(options, "profile"));
  MUST(CreateRunOptions(&run_options));
  OrtSession* session = open_model("count", options);
  run_later(session, run_options, 3);

  char* text;
  uint64_t start;
  MUST(SessionGetProfilingStartTimeNs(session, &start));
  MUST(SessionEndProfiling(session, allocator, &text));
  std::string profile = read_file(take(text));
  MUST(SessionEndProfiling(session, allocator, &text));
  printf("profile %c %d %d, started %d, again '%s'\n", profile[0], profile.find("\"model_run\"") != std::string::npos,
         profile.find("_kernel_time\"") != std::string::npos, start > 0, take(text).c_str());

  run_later(session, run_options, INT64_MAX);
  run("still terminated", session, {"trips", "x"}, {integers({}, {1}), floats({1}, {1})}, {"y"}, run_options);
  MUST(RunOptionsUnsetTerminate(run_options));
  run("a vector for a scalar", session, {"trips", "x"}, {integers({1}, {2}), floats({1}, {1})}, {"y"});
  run("no longer", session, {"trips", "x"}, {integers({}, {1}), floats({1}, {1})}, {"y"}, run_options);
  api->ReleaseRunOptions(run_options);
  api->ReleaseSession(session);
  api->ReleaseSessionOptions(options);
}

static void logging() {
  int counts[5] = {};
  OrtSessionOptions* options = new_options();
  auto count = [](void* counts, OrtLoggingLevel severity, const char*, const char* name, const char*, const char*) {
    static_cast<int*>(counts)[severity] += !strcmp(name, "mine");
  };
  MUST(SetUserLoggingFunction(options, count, counts));
  MUST(SetSessionLogId(options, "mine"));
  MUST(SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_INFO));
  OrtSession* session = open_model("fallible", options);
  run("logged", session, {"x", "at", "shape"}, {floats({1}, {1}), integers({1}, {2}), integers({1}, {1})}, {"found"});
  printf("verbose %d, info %d, error %d\n", counts[0] > 0, counts[1] > 0, counts[3] > 0);
  api->ReleaseSession(session);
  api->ReleaseSessionOptions(options);
}

static void expect(bool holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "not so: %s\n", what);
  exit(1);
}

static bool fails_with(OrtStatus* status, OrtErrorCode code, const char* part) {
  bool holds = status && api->GetErrorCode(status) == code && strstr(api->GetErrorMessage(status), part);
  api->ReleaseStatus(status);
  return holds;
}

#define EXPECT(condition) expect(condition, #condition)
#define IS_NULL(call) expect(fails_with(api->call, ORT_INVALID_ARGUMENT, "null"), #call)

static void own_promises(const OrtApiBase* base) {
  // Version 32 has 429 slots, and a later header must find some more.
  auto slots = reinterpret_cast<void* const*>(base->GetApi(40));
  EXPECT(std::count(slots, slots + 500, nullptr) == 0);
  OrtCustomOpDomain* domain;
  OrtModelCompilationOptions* compilation;
  EXPECT(fails_with(api->CreateCustomOpDomain("mine", &domain), ORT_NOT_IMPLEMENTED, "CreateCustomOpDomain"));
  EXPECT(fails_with(api->RegisterExecutionProviderLibrary(env, "", ""), ORT_NOT_IMPLEMENTED, "RegisterExecution"));
  EXPECT(fails_with(api->GetCompileApi()->CreateModelCompilationOptionsFromSessionOptions(env, nullptr, &compilation),
                    ORT_NOT_IMPLEMENTED, "CreateModelCompilationOptions"));

  OrtSession* session = open_model("arithmetic");
  OrtValue* value = nullptr;
  int64_t shape[] = {2}, huge[] = {INT64_MAX, 4};
  size_t count;
  char* text;
  const char *name = "sum", *nameless = nullptr;
  IS_NULL(CreateEnv(ORT_LOGGING_LEVEL_FATAL, "", nullptr));
  IS_NULL(CreateSession(env, nullptr, nullptr, &session));
  IS_NULL(CreateSessionFromArray(env, nullptr, 5, nullptr, &session));
  IS_NULL(SessionGetInputCount(nullptr, &count));
  IS_NULL(SessionGetInputName(session, 0, nullptr, &text));
  IS_NULL(SessionGetInputName(session, 0, allocator, nullptr));
  IS_NULL(SetInterOpNumThreads(nullptr, 1));
  IS_NULL(CreateTensorWithDataAsOrtValue(cpu, nullptr, 8, shape, 1, FLOAT, &value));
  IS_NULL(CreateTensorAsOrtValue(allocator, nullptr, 1, FLOAT, &value));
  IS_NULL(CreateTensorAsOrtValue(allocator, shape, 1, FLOAT, nullptr));
  IS_NULL(Run(session, nullptr, nullptr, nullptr, 1, &name, 1, &value));
  IS_NULL(Run(session, nullptr, nullptr, nullptr, 0, &nameless, 1, &value));
  IS_NULL(Run(session, nullptr, nullptr, nullptr, 0, &name, 1, nullptr));
  EXPECT(fails_with(api->CreateTensorAsOrtValue(allocator, huge, 2, FLOAT, &value), ORT_FAIL, "too large"));

  // However inputs and outputs overlap, the results are those of the inputs as they were.
  const char *names[] = {"x", "y"}, *wanted[] = {"sum", "product"};
  float memory[] = {1, 2, 3, 4, 5, 0, 0, 0, 0};
  Values inputs = {borrow(memory, {2, 2}), borrow(memory + 3, {2})};
  Values outputs = {borrow(memory + 1, {2, 2}), borrow(memory + 5, {2, 2})};
  MUST(Run(session, nullptr, names, inputs.data(), 2, wanted, 2, outputs.data()));
  EXPECT((std::vector<float>(memory, memory + 9) == std::vector<float>{1, 5, 7, 7, 9, 4, 10, 12, 20}));
  release(outputs);

  // Threads share a session and its inputs.
  std::vector<std::thread> threads;
  for (int thread = 0; thread < 3; thread++) {
    threads.emplace_back([&] {
      OrtValue* sum = nullptr;
      for (int trip = 0; trip < 10; trip++) MUST(Run(session, nullptr, names, inputs.data(), 2, wanted, 1, &sum));
      EXPECT(static_cast<float*>(data_of(sum))[3] == 16);
      release({sum});
    });
  }
  for (std::thread& thread : threads) thread.join();
  release(inputs);
  api->ReleaseSession(session);
}

int main(int argument_count, char** arguments) {
  void* library = argument_count > 1 ? dlopen(arguments[1], RTLD_NOW) : nullptr;
  expect(library, "the first argument is a library");
  const OrtApiBase* base = reinterpret_cast<decltype(&OrtGetApiBase)>(dlsym(library, "OrtGetApiBase"))();
  api = base->GetApi(ORT_API_VERSION);
  setvbuf(stdout, nullptr, _IOLBF, 0);

  OrtThreadingOptions* threading;
  MUST(CreateThreadingOptions(&threading));
  MUST(SetGlobalIntraOpNumThreads(threading, 2));
  MUST(CreateEnvWithGlobalThreadPools(ORT_LOGGING_LEVEL_FATAL, "calls", threading, &env));
  api->ReleaseThreadingOptions(threading);
  MUST(DisableTelemetryEvents(env));
  MUST(CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &cpu));
  MUST(GetAllocatorWithDefaultOptions(&allocator));
  if (argument_count > 2) {
    own_promises(base);
  } else {
    for (auto part : {statuses_and_memory, options_and_pairs, tensors, loading, supplied_weights, runs, texts, containers,
                      bindings, threads_and_profiles, logging}) {
      part();
    }
  }
  api->ReleaseMemoryInfo(cpu);
  api->ReleaseEnv(env);
}
