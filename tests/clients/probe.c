/* Reads the plugin's counters from UCX's VFS inside a client, whichever copy of UCX it loaded. */
#define _GNU_SOURCE
#include "probe.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucs/datastruct/string_buffer.h>
#include <ucs/vfs/base/vfs_obj.h>

#define UCS(function) ((__typeof__(function) *)dlsym(libucs, #function))

static int find_libucs(struct dl_phdr_info *library, size_t size, void *found)
{
    const char *name = basename(library->dlpi_name);

    (void)size;
    if (strncmp(name, "libucs.", 7) != 0 && strncmp(name, "libucs-", 7) != 0) {
        return 0;
    }
    *(const char **)found = library->dlpi_name;
    return 1;
}

static void note_name(const char *name, void *names)
{
    fprintf(names, "%s\n", name);
}

static long read_number(void *libucs, const char *path)
{
    ucs_string_buffer_t text;
    long number = 0;

    UCS(ucs_string_buffer_init)(&text);
    if (UCS(ucs_vfs_path_read_file)(path, &text) == UCS_OK) {
        number = atol(UCS(ucs_string_buffer_cstr)(&text));
    }
    UCS(ucs_string_buffer_cleanup)(&text);
    return number;
}

static long sum_below(void *libucs, const char *directory, const char *counter)
{
    char path[512], *names, *rest;
    size_t length;
    long total = 0;
    FILE *list = open_memstream(&names, &length);

    /* The VFS is locked while it lists, so the names are visited afterwards. */
    UCS(ucs_vfs_path_list_dir)(directory, note_name, list);
    fclose(list);
    for (char *name = strtok_r(names, "\n", &rest); name != NULL; name = strtok_r(NULL, "\n", &rest)) {
        snprintf(path, sizeof(path), "%s/%s", directory, name);
        if (strcmp(basename(directory), "srd") != 0) {
            total += sum_below(libucs, path, counter);
        } else if (strcmp(name, counter) == 0) {
            total += read_number(libucs, path);
        }
    }
    free(names);
    return total;
}

long srd_counter(const char *name)
{
    const char *file = NULL;
    long total = 0;

    if (dl_iterate_phdr(find_libucs, &file)) {
        void *libucs = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);

        total = sum_below(libucs, "/uct/worker", name);
        dlclose(libucs);
    }
    return total;
}
