/* Stands in for NVIDIA's driver library: two cards of 16 GB, whose minor numbers are swapped.
 * A process "uses" a card while it lives and the folder STATE has a file CARD-PID-MEGABYTES. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>

typedef unsigned long long bytes;
struct process { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; };

static unsigned users(long handle, struct process *found) {
    unsigned count = 0, card, pid, megabytes;
    DIR *folder = opendir(STATE);
    for (struct dirent *file; folder && count < 16 && (file = readdir(folder));)
        if (sscanf(file->d_name, "%u-%u-%u", &card, &pid, &megabytes) == 3
            && card == handle - 1 && !kill(pid, 0))
            found[count++] = (struct process){pid, (bytes)megabytes << 20, 0, 0};
    if (folder) closedir(folder);
    return count;
}

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return 0; }
int nvmlDeviceGetHandleByUUID(char *uuid, long *handle) { *handle = uuid[9] - '0' + 1; return 0; }
int nvmlDeviceGetMinorNumber(long handle, unsigned *minor) { *minor = 2 - handle; return 0; }
int nvmlDeviceGetName(long handle, char *name, unsigned size) { sprintf(name, "NVIDIA Fake%ld", handle - 1); return 0; }
int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) { sprintf(uuid, "GPU-fake-%ld", handle - 1); return 0; }

int nvmlDeviceGetUtilizationRates(long handle, unsigned *rates) {
    struct process found[16];
    rates[0] = rates[1] = users(handle, found) ? 75 : 0;
    return 0;
}

int nvmlDeviceGetMemoryInfo(long handle, bytes *memory) {
    struct process found[16];
    memory[0] = 16ull << 30;
    memory[2] = 0;
    for (unsigned i = users(handle, found); i--;) memory[2] += found[i].used;
    memory[1] = memory[0] - memory[2];
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, struct process *into) {
    struct process found[16];
    *count = users(handle, into ? into : found);
    return into || !*count ? 0 : 7; /* NVML_ERROR_INSUFFICIENT_SIZE */
}
