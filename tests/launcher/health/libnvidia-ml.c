/* A stand-in for NVIDIA's library, with the calls that rankguard makes. The folder $FAKE_NVML has its state, a number a
 * file, and is read at each call: see `Gpus` in conftest.py. With -include nvml.h it takes NVIDIA's own declarations. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef NVML_API_VERSION
typedef int nvmlReturn_t;
typedef struct nvmlDevice_st *nvmlDevice_t;
typedef struct nvmlEventSet_st *nvmlEventSet_t;
typedef struct { unsigned long long total, free, used; } nvmlMemory_t;
typedef struct {
    unsigned fieldId, scopeId;
    long long timestamp, latencyUsec;
    int valueType, nvmlReturn;
    union { double dVal; unsigned uiVal; } value;
} nvmlFieldValue_t;
typedef struct {
    nvmlDevice_t device;
    unsigned long long eventType, eventData;
    unsigned gpuInstanceId, computeInstanceId;
} nvmlEventData_t;
#endif

enum { UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, TIMEOUT = 10, HANG = -1, CRASH = -2 };
enum { XID_EVENT = 8, RECOVERY_ACTION = 230, UNSIGNED_INT = 1 };

static struct nvmlDevice_st { int index, registered; } devices[16];
static struct nvmlEventSet_st { FILE *xids; } events;
static int initialized;

static FILE *open_state(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_NVML"), name);
    return fopen(path, "r");
}

static int state(const char *format, ...) {
    char name[64];
    int number = 0;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    FILE *file = open_state(name);
    if (file && fscanf(file, "%d", &number) != 1) abort();
    if (file) fclose(file);
    while (number == HANG) pause();
    if (number == CRASH) abort();
    return number;
}

static int failure(nvmlDevice_t device) { return initialized ? state("%d.error", device->index) : UNINITIALIZED; }

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    int error = state("init");
    initialized = !error;
    return error;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    *count = state("count");
    return initialized ? 0 : UNINITIALIZED;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    if (index >= (unsigned)state("count")) return INVALID_ARGUMENT;
    devices[index].index = index;
    int error = failure(&devices[index]);
    if (!error) *device = &devices[index];
    return error;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length) {
    snprintf(uuid, length, "GPU-%d0c0ffee-0000-4000-8000-000000000000", device->index);
    return failure(device);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length) {
    snprintf(name, length, "Model %d", state("%d.model", device->index));
    return failure(device);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    *memory = (nvmlMemory_t){1 << 30, 1 << 30, 0};
    return failure(device);
}

nvmlReturn_t nvmlDeviceGetRemappedRows(
    nvmlDevice_t device, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    if (state("%d.old", device->index)) return NOT_SUPPORTED;
    *corrected = 0;
    *uncorrected = *pending = state("%d.remap_pending", device->index);
    *failed = state("%d.remap_failed", device->index);
    return failure(device);
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *values) {
    for (nvmlFieldValue_t *field = values; field < values + count; field++) {
        int known = field->fieldId == RECOVERY_ACTION && !state("%d.old", device->index);
        field->nvmlReturn = known ? 0 : NOT_SUPPORTED;
        field->valueType = UNSIGNED_INT;
        memset(&field->value, 0xAB, sizeof field->value); /* undefined unless it succeeds */
        if (known) field->value.uiVal = state("%d.action", device->index);
    }
    return failure(device);
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    fseek(events.xids = open_state("xids"), 0, SEEK_END); /* earlier events are not reported */
    *set = &events;
    return initialized ? 0 : UNINITIALIZED;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
    if (state("%d.old", device->index)) return NOT_SUPPORTED;
    device->registered = types & XID_EVENT;
    return failure(device);
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *data, unsigned milliseconds) {
    int index, xid, error = state("wait");
    clearerr(set->xids);
    while (fscanf(set->xids, "%d %d", &index, &xid) == 2) {
        if (devices[index].registered) {
            *data = (nvmlEventData_t){&devices[index], XID_EVENT, xid, -1, -1};
            return 0;
        }
    }
    usleep(1000 * milliseconds);
    return error ? error : TIMEOUT;
}
