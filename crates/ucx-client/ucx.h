#include <ucp/api/ucp.h>
#include <ucs/config/parser.h>
#include <ucs/debug/log_def.h>
#include <ucs/vfs/base/vfs_obj.h>
#include <uct/api/uct.h>

/* UCX exports its second UCT API but does not install the header. Each function reads only the
 * fields that the mask names, so these prefixes of its structures serve every release. */

typedef struct {
    uint64_t field_mask; /* flags, dmabuf_fd, dmabuf_offset from bit 0 */
    uint64_t flags;
    int dmabuf_fd;
    size_t dmabuf_offset;
} uct_md_mem_reg_params_t;

typedef struct {
    uint64_t field_mask; /* memh, flags, comp from bit 0 */
    unsigned flags;      /* bit 0: invalidate */
    uct_mem_h memh;
    uct_completion_t *comp;
} uct_md_mem_dereg_params_t;

typedef struct {
    uint64_t field_mask; /* flags */
    unsigned flags;      /* bit 0: the key may be invalidated */
} uct_md_mkey_pack_params_t;

typedef struct {
    uint64_t field_mask; /* device_addr, iface_addr, info_string and the rest in order from bit 0 */
    const uct_device_addr_t *device_addr;
    const uct_iface_addr_t *iface_addr;
    char *info_string;
    size_t info_string_length;
    int scope; /* 0: same device, 1: network */
    size_t device_addr_length;
    size_t iface_addr_length;
} uct_iface_is_reachable_params_t;

typedef struct {
    uint64_t field_mask; /* device_addr, iface_addr from bit 0 */
    const uct_device_addr_t *device_addr;
    const uct_iface_addr_t *iface_addr;
    const uct_ep_addr_t *ep_addr;
} uct_ep_is_connected_params_t;

ucs_status_t uct_md_mem_reg_v2(uct_md_h, void *, size_t, const uct_md_mem_reg_params_t *, uct_mem_h *);
ucs_status_t uct_md_mem_dereg_v2(uct_md_h, const uct_md_mem_dereg_params_t *);
ucs_status_t uct_md_mkey_pack_v2(uct_md_h, uct_mem_h, void *, size_t, const uct_md_mkey_pack_params_t *, void *);
int uct_iface_is_reachable_v2(uct_iface_h, const uct_iface_is_reachable_params_t *);
int uct_ep_is_connected(uct_ep_h, const uct_ep_is_connected_params_t *);
/* The second argument is unused flags up to 1.20, and a pointer to a field mask from 1.21. */
ucs_status_t uct_ep_invalidate(uct_ep_h, const uint64_t *);
