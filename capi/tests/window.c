// Every window call between two ranks. With the argument `threads`, on thread-safe endpoints.

#include "check.h"

#define MISPLACED(call, words) FAILS(call, OFI_MTL_ERR_EPOCH, words)

enum { LONG = 1 << 20, TURNS = 100 };

static ofi_mtl_channel *world;
static ofi_mtl_window *window;
static int32_t rank, other;

static int64_t own_word(size_t offset) {
    int64_t word;
    OK(ofi_mtl_window_read(window, offset, &word, sizeof word));
    return word;
}

static void fences_separate_puts_and_gets(void) {
    char *out = malloc(LONG), *in = malloc(LONG);
    memset(out, 'a' + rank, LONG);
    OK(ofi_mtl_window_fence(window, OFI_MTL_NO_PRECEDE));
    OK(ofi_mtl_put(window, other, 0, out, LONG));
    MISPLACED(ofi_mtl_window_fence(window, OFI_MTL_NO_PRECEDE), "no-precede");
    MISPLACED(ofi_mtl_window_lock(window, OFI_MTL_LOCK_SHARED, other, 0), "a fence epoch");
    MISPLACED(ofi_mtl_window_post(window, NULL, 0, 0), "a fence epoch");
    OK(ofi_mtl_window_fence(window, 0));
    OK(ofi_mtl_get(window, other, 0, in, LONG));
    OK(ofi_mtl_window_fence(window, OFI_MTL_NO_SUCCEED));
    CHECK(memcmp(in, out, LONG) == 0);
    MISPLACED(ofi_mtl_put(window, other, 0, out, 1), "no epoch is open");
    memset(out, 0, LONG);
    OK(ofi_mtl_window_write(window, 0, out, LONG));
    free(out);
    free(in);
}

static void posts_admit_their_origins(void) {
    const double halves[] = {0.5, -1.5};
    double sums[2];
    OK(ofi_mtl_window_post(window, &other, 1, 0));
    CHECK(ofi_mtl_window_test(window) == OFI_MTL_PENDING);
    MISPLACED(ofi_mtl_window_fence(window, 0), "`wait`");
    OK(ofi_mtl_window_set_timeout(window, 10));
    FAILS(ofi_mtl_window_wait(window), OFI_MTL_ERR_TIMED_OUT, "`wait`");
    OK(ofi_mtl_window_set_timeout(window, -1));
    OK(ofi_mtl_barrier(world));
    OK(ofi_mtl_window_start(window, &other, 1, 0));
    MISPLACED(ofi_mtl_put(window, rank, 0, halves, 8), "no epoch is open");
    for (int i = 0; i < 2; i++) OK(ofi_mtl_accumulate(window, other, 64, halves, 2, OFI_MTL_DOUBLE, OFI_MTL_SUM));
    OK(ofi_mtl_window_complete(window));
    OK(ofi_mtl_window_wait(window));
    OK(ofi_mtl_window_read(window, 64, sums, sizeof sums));
    CHECK(sums[0] == 1 && sums[1] == -3);
}

static void locks_guard_a_counter(void) {
    const int64_t one = 1;
    int64_t count, old;
    for (int i = 0; i < TURNS; i++) {
        OK(ofi_mtl_window_lock(window, OFI_MTL_LOCK_EXCLUSIVE, 0, 0));
        OK(ofi_mtl_get(window, 0, 0, &count, sizeof count));
        OK(ofi_mtl_window_flush_local(window, 0));
        count++;
        OK(ofi_mtl_put(window, 0, 0, &count, sizeof count));
        OK(ofi_mtl_fetch_and_op(window, 0, 8, &one, &old, OFI_MTL_INT64, OFI_MTL_SUM));
        OK(ofi_mtl_window_unlock(window, 0));
        CHECK(old == count - 1);
    }
    OK(ofi_mtl_barrier(world));
    CHECK(rank == 1 || own_word(0) == 2 * TURNS);
}

static void a_lock_of_all_covers_every_rank(void) {
    const int16_t zero = 0, negative = -5, larger = 3;
    int16_t missed, hit, before, after;
    OK(ofi_mtl_window_lock_all(window, OFI_MTL_LOCK_SHARED, 0));
    OK(ofi_mtl_compare_and_swap(window, other, 16, &negative, &larger, &missed, OFI_MTL_INT16));
    OK(ofi_mtl_compare_and_swap(window, other, 16, &zero, &negative, &hit, OFI_MTL_INT16));
    OK(ofi_mtl_get_accumulate(window, other, 16, &larger, &before, 1, OFI_MTL_INT16, OFI_MTL_MAX));
    OK(ofi_mtl_window_flush_local_all(window));
    CHECK(missed == 0 && hit == 0 && before == -5);
    OK(ofi_mtl_fetch_and_op(window, other, 16, NULL, &after, OFI_MTL_INT16, OFI_MTL_NO_OP));
    OK(ofi_mtl_window_flush(window, other));
    CHECK(after == 3);
    OK(ofi_mtl_window_flush_all(window));
    MISPLACED(ofi_mtl_window_unlock(window, other), "was not locked with `lock`");
    OK(ofi_mtl_window_unlock_all(window));
}

static void mistakes_are_error_codes(void) {
    const int32_t twice[] = {1, 1};
    int64_t word = 0;
    MISPLACED(ofi_mtl_get(window, other, 0, &word, 8), "no epoch is open");
    MISPLACED(ofi_mtl_window_flush(window, other), "no epoch is open");
    MISPLACED(ofi_mtl_window_flush_all(window), "no epoch to flush");
    MISPLACED(ofi_mtl_window_unlock(window, other), "was not locked");
    MISPLACED(ofi_mtl_window_unlock_all(window), "`lock_all`");
    MISPLACED(ofi_mtl_window_complete(window), "`start`");
    MISPLACED(ofi_mtl_window_wait(window), "`post`");
    INVALID(ofi_mtl_window_fence(NULL, 0), "`window` is NULL");
    INVALID(ofi_mtl_window_fence(window, OFI_MTL_NO_CHECK), "OFI_MTL_NO_PRECEDE");
    INVALID(ofi_mtl_window_lock(window, 0, other, 0), "OFI_MTL_LOCK_SHARED");
    INVALID(ofi_mtl_window_lock(window, OFI_MTL_LOCK_SHARED, 2, 0), "no rank 2");
    INVALID(ofi_mtl_window_start(window, twice, 2, 0), "twice");
    INVALID(ofi_mtl_window_post(window, NULL, 1, 0), "`origins` is NULL");

    OK(ofi_mtl_window_lock(window, OFI_MTL_LOCK_SHARED, other, OFI_MTL_NO_CHECK));
    MISPLACED(ofi_mtl_window_lock(window, OFI_MTL_LOCK_SHARED, other, 0), "already");
    MISPLACED(ofi_mtl_window_fence(window, 0), "a lock epoch");
    INVALID(ofi_mtl_put(window, other, LONG + other - 7, &word, 8), "do not lie in");
    INVALID(ofi_mtl_put(window, other, 0, NULL, 8), "`data` is NULL");
    INVALID(ofi_mtl_put(window, -1, 0, &word, 8), "no rank -1");
    INVALID(ofi_mtl_accumulate(window, other, 0, &word, SIZE_MAX / 8 + 2, OFI_MTL_INT64, OFI_MTL_SUM), "length");
    INVALID(ofi_mtl_accumulate(window, other, 0, &word, 1, OFI_MTL_SUM, OFI_MTL_INT64), "no element type");
    INVALID(ofi_mtl_accumulate(window, other, 0, &word, 1, OFI_MTL_DOUBLE, OFI_MTL_OR), "integer");
    INVALID(ofi_mtl_fetch_and_op(window, other, 0, &word, NULL, OFI_MTL_INT64, OFI_MTL_SUM), "`old` is NULL");
    OK(ofi_mtl_window_unlock(window, other));
}

static void a_released_window_fails_the_fence(void) {
    OK(ofi_mtl_window_allocate(world, 0, &window));
    if (rank == 0) {
        FAILS(ofi_mtl_window_fence(window, 0), OFI_MTL_ERR_PEER_CLOSED, "has left the window");
        CHECK(ofi_mtl_last_error_rank() == 1);
    }
    ofi_mtl_window_release(window);
    OK(ofi_mtl_barrier(world));
}

int main(int argc, char **argv) {
    int threads = argc > 1 && strcmp(argv[1], "threads") == 0;
    ofi_mtl_options options = {.size = sizeof options, .flags = threads ? OFI_MTL_THREAD_SAFE : 0};
    ofi_mtl_endpoint *endpoint;
    size_t size;
    OK(ofi_mtl_join(&options, &endpoint));
    OK(ofi_mtl_world(endpoint, &world));
    CHECK(ofi_mtl_channel_size(world) == 2);
    rank = ofi_mtl_channel_rank(world);
    other = 1 - rank;

    FAILS(ofi_mtl_window_allocate(world, rank ? SIZE_MAX : 8, &window), OFI_MTL_ERR_LIMIT, "rank 1");
    OK(ofi_mtl_window_allocate(world, LONG + rank, &window));
    OK(ofi_mtl_window_bytes(window, other, &size));
    CHECK(size == (size_t)(LONG + other));
    fences_separate_puts_and_gets();
    posts_admit_their_origins();
    locks_guard_a_counter();
    a_lock_of_all_covers_every_rank();
    mistakes_are_error_codes();
    OK(ofi_mtl_window_free(window));
    a_released_window_fails_the_fence();

    ofi_mtl_channel_release(world);
    OK(ofi_mtl_close(endpoint, 30000));
    return EXIT_SUCCESS;
}
