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

struct walk {
    void *libucs;
    const char *counter;
    const char *directory;
    long *total;
};

#define UCS(walk, function) ((__typeof__(function) *)dlsym((walk)->libucs, #function))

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

static void visit(const char *name, void *argument)
{
    const struct walk *parent = argument;
    struct walk child = *parent;
    char path[512];

    snprintf(path, sizeof(path), "%s/%s", parent->directory, name);
    if (strcmp(basename(parent->directory), "srd") == 0 && strcmp(name, parent->counter) == 0) {
        ucs_string_buffer_t text;

        UCS(parent, ucs_string_buffer_init)(&text);
        if (UCS(parent, ucs_vfs_path_read_file)(path, &text) == UCS_OK) {
            *parent->total += atol(UCS(parent, ucs_string_buffer_cstr)(&text));
        }
        UCS(parent, ucs_string_buffer_cleanup)(&text);
        return;
    }
    child.directory = path;
    UCS(parent, ucs_vfs_path_list_dir)(path, visit, &child);
}

long srd_counter(const char *name)
{
    const char *libucs = NULL;
    long total = 0;

    if (dl_iterate_phdr(find_libucs, &libucs)) {
        struct walk root = {dlopen(libucs, RTLD_LAZY | RTLD_NOLOAD), name, "/uct", &total};

        visit("worker", &root);
        dlclose(root.libucs);
    }
    return total;
}
