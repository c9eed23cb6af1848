/* A stand-in for libnvidia-ml.so.1, so that the real pynvml is in the loop on machines without a GPU.
 *
 * Every query reads a file under $STAND_IN_GPUS, so a test can change the GPUs while a worker runs; see gpus.py.
 * A file that holds "!N" makes its query fail with NVML's error N.
 * Like an old driver, it lacks a function that pynvml wants: the one for graphics processes.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, TEXT = 4096 };

typedef unsigned long long Bytes;
typedef struct { Bytes total, free, used; } Memory;
typedef struct { unsigned version; Bytes total, reserved, free, used; } Memory2;
typedef struct { unsigned pid; Bytes used; unsigned gpu_instance, compute_instance; } Process;

/* A handle is the GPU's index plus one. The null handle stands for the driver. */
static int query(uintptr_t gpu, const char *name, char *text, unsigned size) {
    char path[TEXT];
    snprintf(path, sizeof path, "%s/%d.%s", getenv("STAND_IN_GPUS"), (int)gpu - 1, name);
    FILE *file = fopen(path, "r");
    if (!file) return NOT_SUPPORTED;
    text[fread(text, 1, size - 1, file)] = 0;
    fclose(file);
    return text[0] == '!' ? atoi(text + 1) : SUCCESS;
}

static int number(uintptr_t gpu, const char *name, unsigned *value) {
    char text[TEXT];
    int error = query(gpu, name, text, TEXT);
    if (!error) *value = atoi(text);
    return error;
}

int nvmlDeviceGetCount_v2(unsigned *count) { return number(0, "count", count); }
int nvmlInitWithFlags(unsigned flags) { return nvmlDeviceGetCount_v2(&flags); }
int nvmlDeviceGetUUID(uintptr_t gpu, char *text, unsigned size) { return query(gpu, "uuid", text, size); }
int nvmlDeviceGetName(uintptr_t gpu, char *text, unsigned size) { return query(gpu, "model", text, size); }
int nvmlDeviceGetMigMode(uintptr_t gpu, unsigned *now, unsigned *pending) { return number(gpu, "mig", now); }
int nvmlDeviceGetUtilizationRates(uintptr_t gpu, unsigned *rates) { return number(gpu, "utilisation", rates); }
int nvmlDeviceGetTemperature(uintptr_t gpu, int sensor, unsigned *value) { return number(gpu, "temperature", value); }
int nvmlDeviceGetComputeMode(uintptr_t gpu, unsigned *mode) { return number(gpu, "compute_mode", mode); }
int nvmlDeviceGetTemperatureV(uintptr_t gpu, unsigned *fields) { return number(gpu, "temperature_v", fields + 2); }
const char *nvmlErrorString(int error) { return "Stand-in error"; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *gpu) {
    *gpu = index + 1;
    return number(*gpu, "handle", &index);
}

int nvmlDeviceGetMemoryInfo(uintptr_t gpu, Memory *memory) {
    char text[TEXT];
    int error = query(gpu, "memory", text, TEXT);
    if (error) return error;
    sscanf(text, "%llu %llu", &memory->total, &memory->used);
    memory->free = memory->total - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(uintptr_t gpu, Memory2 *memory) {
    char text[TEXT];
    if (memory->version != (2u << 24 | sizeof *memory)) return INVALID_ARGUMENT;
    int error = query(gpu, "memory_v2", text, TEXT);
    if (error) return error;
    sscanf(text, "%llu %llu %llu", &memory->total, &memory->used, &memory->reserved);
    memory->free = memory->total - memory->used - memory->reserved;
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t gpu, unsigned *count, Process *processes) {
    char text[TEXT];
    int error = query(gpu, "processes", text, TEXT), length;
    if (error) return error;
    unsigned room = *count;
    Process process = {0};
    *count = 0;
    for (char *at = text; sscanf(at, "%u %llu%n", &process.pid, &process.used, &length) == 2; at += length, ++*count)
        if (*count < room) processes[*count] = process;
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

/* As libcuda.so.1: the first call reads the list of GPUs, and its answer stays, also in a forked process. */
int cuInit(unsigned flags) {
    static int answer = -1;
    const char *gpus = getenv("CUDA_VISIBLE_DEVICES");
    if (answer < 0) answer = gpus && !*gpus ? 100 : SUCCESS;
    return answer;
}
