/* Stands in for NVIDIA's driver under the real Python binding. Each value is the file $FAKE_GPUS/INDEX/NAME. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, BAD_ARGUMENT = 2, NOT_SUPPORTED = 3, TIMEOUT = 10, LOST = 15, LINKS = 2 };
typedef struct { char old_id[16]; unsigned domain, bus, device; } Pci;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version, sensor; int c; } Temperature;
typedef struct { unsigned id, scope; long long at, took; unsigned type, status; unsigned long long value; } Field;
typedef struct { long handle; unsigned long long type, data; unsigned instance, compute_instance; } Event;

static long long value(long gpu, const char *name, long long otherwise) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%ld/%s", getenv("FAKE_GPUS"), gpu, name);
    FILE *file = fopen(path, "r");
    if (file) {
        if (fscanf(file, "%lld", &otherwise) != 1) abort();
        fclose(file);
    }
    return otherwise;
}

/* A handle is the GPU's index plus one. A value of -1 is not supported. */
#define ANSWER(target, name, otherwise) do { \
    while (value(handle - 1, "hangs", 0)) usleep(10000); \
    if (value(handle - 1, "lost", 0)) return LOST; \
    long long found = value(handle - 1, name, otherwise); \
    if (found < 0) return NOT_SUPPORTED; \
    (target) = found; \
} while (0)

int nvmlInitWithFlags(unsigned flags) { return OK; }
const char *nvmlErrorString(int code) { return "an error"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    for (*count = 0; value(*count, "bus", 0);) ++*count;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return OK; }
int nvmlDeviceGetPciInfo_v3(long handle, Pci *pci) { ANSWER(pci->bus, "bus", 0); return OK; }
int nvmlDeviceGetUUID(long handle, char *text, unsigned size) { snprintf(text, size, "GPU-%08ld", handle - 1); return OK; }
#ifdef NEWEST /* without the call that CUDA 14 removes */
int nvmlDeviceGetTemperatureV(long handle, Temperature *answer) { ANSWER(answer->c, "temperature", 55); return OK; }
#else
int nvmlDeviceGetTemperature(long handle, int sensor, unsigned *c) { ANSWER(*c, "temperature", 55); return OK; }
#endif
int nvmlDeviceGetTemperatureThreshold(long handle, int kind, unsigned *c) { ANSWER(*c, "slowdown", kind == 1 ? 89 : 95); return OK; }

int nvmlDeviceGetComputeMode(long handle, int *mode) { ANSWER(*mode, "compute_mode", 0); return OK; }

int nvmlDeviceGetMemoryInfo(long handle, Memory *memory) {
    memory->total = 80ULL << 30;
    ANSWER(memory->used, "used_bytes", 0);
    memory->free = memory->total - memory->used;
    return OK;
}

/* Only under its old name, as before driver 535. */
int nvmlDeviceGetCurrentClocksThrottleReasons(long handle, unsigned long long *bits) { ANSWER(*bits, "throttle", 0); return OK; }

int nvmlDeviceGetTotalEccErrors(long handle, int is_uncorrected, int is_lifetime, unsigned long long *count) {
    ANSWER(*count, is_uncorrected ? "uncorrected" : "corrected", 0);
    return OK;
}

int nvmlDeviceGetRemappedRows(long handle, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    *uncorrected = 0;
    ANSWER(*corrected, "rows", 0);
    ANSWER(*pending, "remap_pending", 0);
    ANSWER(*failed, "remap_failed", 0);
    return OK;
}

int nvmlDeviceGetNvLinkState(long handle, unsigned link, unsigned *is_up) {
    if (link >= LINKS) return BAD_ARGUMENT;
    ANSWER(*is_up, link ? "link1" : "link0", 1);
    return OK;
}

int nvmlDeviceGetNvLinkErrorCounter(long handle, unsigned link, int counter, unsigned long long *count) {
#ifdef NEWEST /* as on Blackwell */
    return NOT_SUPPORTED;
#endif
    ANSWER(*count, link || counter ? "none" : "link_errors", 0);
    return OK;
}

/* Each is the file fieldID.SCOPE, and is not supported if there is none. */
int nvmlDeviceGetFieldValues(long handle, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++) {
        char name[64];
        snprintf(name, sizeof name, "field%u.%u", field->id, field->scope);
        long long found = value(handle - 1, name, -1);
        field->status = found < 0 ? NOT_SUPPORTED : OK;
        field->type = 3;
        field->value = found;
    }
    return OK;
}

/* A GPU's Xids are the files xid0, xid1 and so on. An event set has the number of each GPU's next, plus one. */
enum { MOST_GPUS = 64, XID_EVENTS = 8 };

static long long xid(long gpu, long number) {
    char name[64];
    snprintf(name, sizeof name, "xid%ld", number);
    return value(gpu, name, 0);
}

int nvmlEventSetCreate(long **set) { *set = calloc(MOST_GPUS, sizeof **set); return OK; }

int nvmlDeviceRegisterEvents(long handle, unsigned long long types, long *set) {
    if (types != XID_EVENTS || value(handle - 1, "events", 0) < 0) return NOT_SUPPORTED;
    for (set[handle - 1] = 1; xid(handle - 1, set[handle - 1] - 1);) set[handle - 1]++;
    return OK;
}

int nvmlEventSetWait_v2(long *set, Event *event, unsigned timeout_ms) {
    for (long gpu = 0; gpu < MOST_GPUS; gpu++) {
        long long code = set[gpu] ? xid(gpu, set[gpu] - 1) : 0;
        if (code) {
            set[gpu]++;
            *event = (Event){gpu + 1, XID_EVENTS, code};
            return OK;
        }
    }
    return TIMEOUT;
}
