/* Opens UCX with RTLD_LOCAL, as Python does, and sends itself a message through the plugin.
 * Usage: local-host LIBUCP */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include "../clients/probe.h"

#define UCP(function) ((__typeof__(function) *)dlsym(libucp, #function))
#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

static void *libucp;
static char sent[100000], received[sizeof(sent)];

static void finish(ucp_worker_h worker, void *request)
{
    REQUIRE(!UCS_PTR_IS_ERR(request));
    if (request != NULL) {
        while (UCP(ucp_request_check_status)(request) == UCS_INPROGRESS) {
            UCP(ucp_worker_progress)(worker);
        }
        REQUIRE(UCP(ucp_request_check_status)(request) == UCS_OK);
        UCP(ucp_request_free)(request);
    }
}

int main(int argc, char **argv)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_ep_params_t ep_params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    ucp_worker_params_t worker_params = {0};
    ucp_request_param_t plain = {0};
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_address_t *address;
    ucp_ep_h ep;
    size_t length;
    void *receive;

    alarm(120);
    REQUIRE(argc == 2 && (libucp = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL)) != NULL);
    REQUIRE(UCP(ucp_init_version)(1, 18, &params, NULL, &context) == UCS_OK);
    REQUIRE(UCP(ucp_worker_create)(context, &worker_params, &worker) == UCS_OK);
    REQUIRE(UCP(ucp_worker_get_address)(worker, &address, &length) == UCS_OK);
    ep_params.address = address;
    REQUIRE(UCP(ucp_ep_create)(worker, &ep_params, &ep) == UCS_OK);

    for (size_t i = 0; i < sizeof(sent); i++) {
        sent[i] = i % 251;
    }
    receive = UCP(ucp_tag_recv_nbx)(worker, received, sizeof(received), 0, 0, &plain);
    finish(worker, UCP(ucp_tag_send_nbx)(ep, sent, sizeof(sent), 0, &plain));
    finish(worker, receive);
    REQUIRE(memcmp(sent, received, sizeof(sent)) == 0);
    REQUIRE(srd_counter("wqes") > 0);

    finish(worker, UCP(ucp_ep_close_nbx)(ep, &plain));
    UCP(ucp_worker_release_address)(worker, address);
    UCP(ucp_worker_destroy)(worker);
    UCP(ucp_cleanup)(context);
    return 0;
}
