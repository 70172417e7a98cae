// What the differential test's calls share: the table, and ways to make values and to print what comes back.
#pragma once

#include <onnxruntime_c_api.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

inline const OrtApi* api;
inline OrtEnv* env;
inline OrtMemoryInfo* cpu;
inline OrtAllocator* allocator;

using Shape = std::vector<int64_t>;
using Names = std::vector<const char*>;
using Values = std::vector<OrtValue*>;

// Prints a status's code, and says whether it was a success.
inline bool report(const char* call, OrtStatus* status) {
  printf("%s: code %d\n", call, status ? api->GetErrorCode(status) : 0);
  if (status && !*api->GetErrorMessage(status)) puts("  with no message");
  api->ReleaseStatus(status);
  return !status;
}

inline void require(const char* call, OrtStatus* status) {
  if (!status) return;
  fprintf(stderr, "%s failed: %s\n", call, api->GetErrorMessage(status));
  exit(1);
}

// A call whose code is part of the transcript, and one that must succeed.
#define TRY(call) report(#call, api->call)
#define MUST(call) require(#call, api->call)

// A caller's allocator of an old version, which counts its blocks. That shows who frees what.
struct Counting : OrtAllocator {
  int live = 0;

  Counting() : OrtAllocator{} {
    version = 17;
    Alloc = [](OrtAllocator* self, size_t size) {
      static_cast<Counting*>(self)->live++;
      return malloc(size);
    };
    Free = [](OrtAllocator* self, void* block) {
      static_cast<Counting*>(self)->live -= block != nullptr;
      free(block);
    };
    Info = [](const OrtAllocator*) -> const OrtMemoryInfo* { return cpu; };
  }
};

inline std::string take(char* text, OrtAllocator* owner = allocator) {
  std::string copy = text ? text : "(null)";
  owner->Free(owner, text);
  return copy;
}

inline OrtValue* borrow(void* data, size_t bytes, Shape shape, ONNXTensorElementDataType type) {
  OrtValue* value;
  MUST(CreateTensorWithDataAsOrtValue(cpu, data, bytes, shape.data(), shape.size(), type, &value));
  return value;
}

inline OrtValue* borrow(float* data, Shape shape) {
  size_t count = 1;
  for (int64_t size : shape) count *= size;
  return borrow(data, count * sizeof(float), shape, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
}

inline void* data_of(OrtValue* value) {
  void* data;
  MUST(GetTensorMutableData(value, &data));
  return data;
}

template <class T>
OrtValue* tensor(ONNXTensorElementDataType type, Shape shape, const std::vector<T>& elements) {
  OrtValue* value;
  MUST(CreateTensorAsOrtValue(allocator, shape.data(), shape.size(), type, &value));
  if (!elements.empty()) memcpy(data_of(value), elements.data(), elements.size() * sizeof(T));
  return value;
}

inline OrtValue* floats(Shape shape, std::vector<float> elements) {
  return tensor(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, shape, elements);
}

inline OrtValue* integers(Shape shape, std::vector<int64_t> elements) {
  return tensor(ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, shape, elements);
}

inline OrtValue* strings(Shape shape, Names elements) {
  OrtValue* value = tensor<char>(ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING, shape, {});
  MUST(FillStringTensor(value, elements.data(), elements.size()));
  return value;
}

inline void release(const Values& values) {
  for (OrtValue* value : values) api->ReleaseValue(value);
}

inline void print(const OrtTensorTypeAndShapeInfo* info) {
  ONNXTensorElementDataType type;
  size_t rank;
  MUST(GetTensorElementType(info, &type));
  MUST(GetDimensionsCount(info, &rank));
  Shape shape(rank);
  Names names(rank);
  MUST(GetDimensions(info, shape.data(), rank));
  MUST(GetSymbolicDimensions(info, names.data(), rank));
  printf(" type %d [", type);
  for (size_t axis = 0; axis < rank; axis++) printf(" %ld%s", static_cast<long>(shape[axis]), names[axis]);
  printf(" ]");
}

// Prints a type, and releases it.
inline void print(OrtTypeInfo* info) {
  ONNXType kind;
  const OrtTensorTypeAndShapeInfo* tensor;
  const OrtSequenceTypeInfo* sequence;
  const OrtMapTypeInfo* map;
  const OrtOptionalTypeInfo* optional;
  OrtTypeInfo* inner = nullptr;
  MUST(GetOnnxTypeFromTypeInfo(info, &kind));
  MUST(CastTypeInfoToTensorInfo(info, &tensor));
  MUST(CastTypeInfoToSequenceTypeInfo(info, &sequence));
  MUST(CastTypeInfoToMapTypeInfo(info, &map));
  MUST(CastTypeInfoToOptionalTypeInfo(info, &optional));
  printf(" kind %d", kind);
  if (tensor) print(tensor);
  if (sequence) MUST(GetSequenceElementType(sequence, &inner));
  if (optional) MUST(GetOptionalContainedTypeInfo(optional, &inner));
  if (map) {
    ONNXTensorElementDataType key;
    MUST(GetMapKeyType(map, &key));
    MUST(GetMapValueType(map, &inner));
    printf(" keys %d", key);
  }
  if (inner) print(inner);
  api->ReleaseTypeInfo(info);
}

inline void print_elements(OrtValue* value) {
  OrtTensorTypeAndShapeInfo* info;
  ONNXTensorElementDataType type;
  size_t count;
  MUST(GetTensorTypeAndShape(value, &info));
  MUST(GetTensorElementType(info, &type));
  MUST(GetTensorShapeElementCount(info, &count));
  api->ReleaseTensorTypeAndShapeInfo(info);
  size_t length;
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING) {
    for (size_t index = 0; index < count; index++) {
      MUST(GetStringTensorElementLength(value, index, &length));
      std::string text(length, '?');
      MUST(GetStringTensorElement(value, length, index, text.data()));
      printf(" '%s'", text.c_str());
    }
    return;
  }
  MUST(GetTensorSizeInBytes(value, &length));
  auto bytes = static_cast<const unsigned char*>(data_of(value));
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) {
    for (size_t index = 0; index < count; index++) {
      float element;
      memcpy(&element, bytes + index * sizeof element, sizeof element);
      printf(" %g", element);
    }
  } else {
    for (size_t index = 0; index < length; index++) printf(" %02x", bytes[index]);
  }
}

inline void print(OrtValue* value) {
  int is_present, is_tensor;
  MUST(HasValue(value, &is_present));
  if (!is_present) return (void)printf(" absent");
  OrtTypeInfo* info;
  MUST(GetTypeInfo(value, &info));
  print(info);
  MUST(IsTensor(value, &is_tensor));
  if (is_tensor) return print_elements(value);
  size_t count;
  MUST(GetValueCount(value, &count));
  for (size_t index = 0; index < count; index++) {
    OrtValue* part;
    MUST(GetValue(value, static_cast<int>(index), allocator, &part));
    printf(" (");
    print(part);
    printf(" )");
    api->ReleaseValue(part);
  }
}

template <class T>
void show(const char* label, T what) {
  printf("%s:", label);
  print(what);
  puts("");
}

// The models are in the current folder.
inline OrtSession* open_model(const std::string& name, OrtSessionOptions* options = nullptr) {
  OrtSession* session = nullptr;
  report(("open " + name).c_str(), api->CreateSession(env, (name + ".onnx").c_str(), options, &session));
  return session;
}

// Runs a session into `outputs`, and prints them if it succeeds.
inline void run_into(const char* label, OrtSession* session, Names names, Values inputs, Names wanted, Values& outputs,
                     OrtRunOptions* options = nullptr) {
  OrtStatus* status =
      api->Run(session, options, names.data(), inputs.data(), inputs.size(), wanted.data(), wanted.size(), outputs.data());
  if (!report(label, status)) return;
  for (size_t index = 0; index < wanted.size(); index++) show(wanted[index], outputs[index]);
}

// Runs a session, prints its outputs, and releases those and the inputs.
inline void run(const char* label, OrtSession* session, Names names, Values inputs, Names wanted,
                OrtRunOptions* options = nullptr) {
  Values outputs(wanted.size() + 1);
  run_into(label, session, names, inputs, wanted, outputs, options);
  release(inputs);
  release(outputs);
}
