// The part of a stand-in for CANN that does something: one device, whose memory is the host's, and a log.
// `cann.py` defines every other function that torch_npu names. An operator computes nothing, and only logs its name.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0 };

// The log. A name that starts with "graph:" went to the stream that is being captured.

static char log_text[1 << 20];
static size_t log_length;
static void* captured_stream;

static int logged(const char* name, void* stream) {
  if (log_length + 256 > sizeof log_text) abort();
  log_length += sprintf(log_text + log_length, "%s%s ", stream && stream == captured_stream ? "graph:" : "", name);
  return OK;
}

const char* take_log(void) {
  log_text[log_length] = 0;
  log_length = 0;
  return log_text;
}

// The device and the release.

static int new_handle(void** handle) {
  *handle = malloc(1);
  return OK;
}

static int answer(int* place, int value) {
  *place = value;
  return OK;
}

static int answer_text(char* place, const char* text) {
  strcpy(place, text);
  return OK;
}

const char* aclrtGetSocName(void) { return getenv("STAND_IN_SOC"); }
int aclrtGetDeviceCount(int* count) { return answer(count, 1); }
int aclrtGetDevice(int* index) { return answer(index, 0); }
int aclsysGetCANNVersion(int package, char* version) { return answer_text(version, "9.1.0"); }
int aclsysGetVersionStr(char* package, char* version) { return answer_text(version, "9.1.0"); }
int aclsysGetVersionNum(char* package, int* version) { return answer(version, 90100000); }
size_t aclGetCompileoptSize(int option) { return sizeof "disable"; }
int aclGetCompileopt(int option, char* value) { return answer_text(value, "disable"); }

int aclrtGetCurrentContext(void** context) {
  *context = log_text;
  return OK;
}

// Memory.

int aclrtMalloc(void** memory, size_t bytes) {
  if (posix_memalign(memory, 4096, bytes)) abort();
  memset(*memory, 0, bytes);
  return OK;
}

int aclrtMallocAlign32(void** memory, size_t bytes) { return aclrtMalloc(memory, bytes); }
int aclrtMallocWithCfg(void** memory, size_t bytes) { return aclrtMalloc(memory, bytes); }
int aclrtMallocHost(void** memory, size_t bytes) { return aclrtMalloc(memory, bytes); }
int aclrtMallocHostWithCfg(void** memory, size_t bytes) { return aclrtMalloc(memory, bytes); }

int aclrtGetMemInfo(int kind, size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = *total_bytes = (size_t)16 << 30;
  return OK;
}

int aclrtMemcpyAsync(void* target, size_t room, const void* source, size_t bytes, int kind, void* stream) {
  memmove(target, source, bytes);
  return logged("Memcpy", stream);
}

int aclrtMemcpyAsyncWithCondition(void* target, size_t room, const void* source, size_t bytes, int kind, void* stream) {
  return aclrtMemcpyAsync(target, room, source, bytes, kind, stream);
}

int aclrtMemcpy(void* target, size_t room, const void* source, size_t bytes, int kind) {
  return aclrtMemcpyAsync(target, room, source, bytes, kind, NULL);
}

// Streams, events and graphs.

int aclrtCreateStream(void** stream) { return new_handle(stream); }
int aclrtCreateStreamWithConfig(void** stream) { return new_handle(stream); }
int aclrtCreateEvent(void** event) { return new_handle(event); }
int aclrtCreateEventWithFlag(void** event) { return new_handle(event); }
int aclrtCreateEventExWithFlag(void** event) { return new_handle(event); }
int aclrtQueryEventStatus(void* event, int* is_complete) { return answer(is_complete, 1); }
int aclrtQueryEvent(void* event, int* is_pending) { return answer(is_pending, 0); }
int aclrtSynchronizeStream(void* stream) { return logged("Synchronize", stream); }
int aclrtSynchronizeStreamWithTimeout(void* stream) { return logged("Synchronize", stream); }
int aclrtSynchronizeDevice(void) { return logged("Synchronize", captured_stream); }
int aclrtSynchronizeDeviceWithTimeout(void) { return logged("Synchronize", captured_stream); }

int aclmdlRICaptureBegin(void* stream) {
  captured_stream = stream;
  return OK;
}

int aclmdlRICaptureGetInfo(void* stream, int* is_capturing, void** graph) {
  if (graph) *graph = log_text;
  return answer(is_capturing, stream && stream == captured_stream);
}

int aclmdlRICaptureEnd(void* stream, void** graph) {
  captured_stream = NULL;
  *graph = log_text;
  return OK;
}

// Operators that CANN compiles on first use. Their stream is the last of many arguments, and is not looked at.

int aclopCompileAndExecute(const char* name) { return logged(name, captured_stream); }
int aclopCompileAndExecuteV2(const char* name) { return logged(name, captured_stream); }

// NNAL. Its operations and its context are C++ objects, of which torch_npu needs only the tables of virtual functions.

static long nothing(void) { return OK; }
static long execute(void) { return logged("Atb", captured_stream); }
static void* atb_methods[] = {nothing, nothing, nothing, nothing, nothing, nothing, nothing, execute};
static void* atb_object = atb_methods;

static int new_atb_object(void** object) {
  *object = &atb_object;
  return OK;
}
