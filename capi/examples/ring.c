// Passes a token round a ring of ranks, then collects a greeting from each through a callback.
//
//     cc ring.c $(pkg-config --cflags --libs ofi-mtl) -o ring
//     ofi-mtl run -n 4 -- ./ring

#include <ofi_mtl.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKEN_TAG, GREETING_TAG };

struct collector {
    ofi_mtl_completion completion;
    ofi_mtl_channel *world;
    char text[64];
    int missing;
};

static int check(int result) {
    if (result < 0) {
        fprintf(stderr, "%s: %s\n", ofi_mtl_strerror(result), ofi_mtl_last_error());
        exit(EXIT_FAILURE);
    }
    return result;
}

static void await_greeting(struct collector *collector) {
    ofi_mtl_request request;
    check(ofi_mtl_irecv(collector->world, OFI_MTL_ANY_SOURCE, GREETING_TAG, collector->text,
                        sizeof collector->text, &collector->completion, &request));
}

static void on_greeting(void *argument, int code, const ofi_mtl_status *status) {
    struct collector *collector = argument;
    check(code);
    printf("rank %d says: %.*s\n", status->source, (int)status->length, collector->text);
    if (--collector->missing > 0) await_greeting(collector);
}

int main(void) {
    ofi_mtl_endpoint *endpoint;
    ofi_mtl_channel *world;
    check(ofi_mtl_join(NULL, &endpoint));
    check(ofi_mtl_world(endpoint, &world));
    int rank = check(ofi_mtl_channel_rank(world)), size = check(ofi_mtl_channel_size(world));
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;

    int token = 0;
    if (rank != 0) check(ofi_mtl_recv(world, previous, TOKEN_TAG, &token, sizeof token, NULL));
    token += 1;
    check(ofi_mtl_send(world, next, TOKEN_TAG, &token, sizeof token));

    char greeting[64];
    int length = snprintf(greeting, sizeof greeting, "I passed on %d", token);
    check(ofi_mtl_send(world, 0, GREETING_TAG, greeting, (size_t)length));

    if (rank == 0) {
        check(ofi_mtl_recv(world, previous, TOKEN_TAG, &token, sizeof token, NULL));
        printf("the token visited %d ranks\n", token);

        struct collector collector = {{on_greeting, &collector}, world, "", size};
        await_greeting(&collector);
        while (collector.missing > 0) check(ofi_mtl_progress_wait(endpoint, -1));
    }

    ofi_mtl_channel_release(world);
    check(ofi_mtl_close(endpoint, -1));
    return EXIT_SUCCESS;
}
