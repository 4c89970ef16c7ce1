// Which message a receive gets, and that it gets one at all.

#include "rules.h"

static int length_of(int index) {
    static const int LENGTHS[] = {0, LONG, 1, 4097, 12, 16384, 16385, 13, 3};
    return LENGTHS[index % 9];
}

// Messages of every size and mode from one sender arrive in order, whatever the wildcards.
void order(void) {
    enum { MESSAGES = 90 };
    MPI_Request requests[MESSAGES];
    int *sent[MESSAGES], *in = pattern(LONG, 0), *next = calloc((size_t)size, sizeof(int));
    for (int i = 0; i < MESSAGES; i++) {
        sent[i] = pattern(length_of(i), rank + i);
        (i % 4 ? MPI_Isend : MPI_Issend)(sent[i], length_of(i), MPI_INT, 0, i % 5, WORLD, &requests[i]);
    }
    for (int n = 0; rank == 0 && n < MESSAGES * size; n++) {
        MPI_Status status;
        int source = n % 3 || next[n % size] == MESSAGES ? MPI_ANY_SOURCE : n % size;
        if (n % 7 == 0) {
            MPI_Probe(source, MPI_ANY_TAG, WORLD, &status);
            source = status.MPI_SOURCE;
            CHECK(count_of(&status, MPI_INT) == length_of(next[source]));
        }
        MPI_Recv(in, LONG, MPI_INT, source, MPI_ANY_TAG, WORLD, &status);
        int i = next[status.MPI_SOURCE]++;
        CHECK(status.MPI_TAG == i % 5 && count_of(&status, MPI_INT) == length_of(i));
        CHECK(has_pattern(in, length_of(i), status.MPI_SOURCE + i));
    }
    MPI_Waitall(MESSAGES, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < MESSAGES; i++) free(sent[i]);

    // Receives match in the order in which they were posted.
    const int sources[] = {MPI_ANY_SOURCE, 1, 1, MPI_ANY_SOURCE}, wanted[] = {7, MPI_ANY_TAG, 7, MPI_ANY_TAG};
    for (int i = 0; rank == 0 && i < 4; i++)
        MPI_Irecv(&in[i], 1, MPI_INT, sources[i], wanted[i], WORLD, &requests[i]);
    MPI_Barrier(WORLD);
    for (int i = 0; rank == 1 && i < 4; i++) MPI_Send(&i, 1, MPI_INT, 0, 7, WORLD);
    MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
    CHECK(rank != 0 || has_pattern(in, 4, 0));
    free(in);
    free(next);
}

// Rank 1 floods rank 0 until rank 2 has been served a hundred times, which starvation would prevent.
void fairness(void) {
    enum { FLOOD, SERVE, LAST, STOP, SERVINGS = 100 };
    MPI_Status status;
    if (rank == 0) {
        for (int served = 0; served < SERVINGS; served += status.MPI_TAG == SERVE)
            MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        MPI_Send(NULL, 0, MPI_INT, 1, STOP, WORLD);
        while (status.MPI_TAG != LAST) MPI_Recv(NULL, 0, MPI_INT, 1, MPI_ANY_TAG, WORLD, &status);
    } else if (rank == 1) {
        MPI_Send(NULL, 0, MPI_INT, 2, FLOOD, WORLD);
        for (int stop = 0; !stop; MPI_Iprobe(0, STOP, WORLD, &stop, IGNORE))
            for (int i = 0; i < 64; i++) MPI_Send(NULL, 0, MPI_INT, 0, FLOOD, WORLD);
        MPI_Recv(NULL, 0, MPI_INT, 0, STOP, WORLD, IGNORE);
        MPI_Send(NULL, 0, MPI_INT, 0, LAST, WORLD);
    } else if (rank == 2) {
        MPI_Recv(NULL, 0, MPI_INT, 1, FLOOD, WORLD, IGNORE);
        for (int i = 0; i < SERVINGS; i++) MPI_Send(NULL, 0, MPI_INT, 0, SERVE, WORLD);
    }
}

// Whichever call rank 0 waits in, its part of a non-blocking collective goes on. Rank 1 needs that first.
void progress(void) {
    enum { SSEND, LONG_SEND, IPROBE, IMPROBE, RECV, WAYS };
    int *values = pattern(LONG, 0), *sums = pattern(LONG, 0), *message = pattern(LONG, 1);
    for (int way = 0; way < WAYS; way++) {
        MPI_Request collective;
        MPI_Message claimed;
        int found = 0;
        MPI_Iallreduce(values, sums, LONG, MPI_INT, MPI_SUM, WORLD, &collective);
        if (rank == 0 && way == SSEND) MPI_Ssend(message, 1, MPI_INT, 1, way, WORLD);
        if (rank == 0 && way == LONG_SEND) MPI_Send(message, LONG, MPI_INT, 1, way, WORLD);
        while (rank == 0 && way == IPROBE && !found) MPI_Iprobe(1, way, WORLD, &found, IGNORE);
        while (rank == 0 && way == IMPROBE && !found) MPI_Improbe(1, way, WORLD, &found, &claimed, IGNORE);
        if (rank == 0 && way == IMPROBE) MPI_Mrecv(NULL, 0, MPI_INT, &claimed, IGNORE);
        else if (rank == 0 && way >= IPROBE) MPI_Recv(NULL, 0, MPI_INT, 1, way, WORLD, IGNORE);
        MPI_Wait(&collective, IGNORE);
        if (rank == 1 && way < IPROBE) MPI_Recv(message, LONG, MPI_INT, 0, way, WORLD, IGNORE);
        else if (rank == 1) MPI_Send(NULL, 0, MPI_INT, 0, way, WORLD);
        CHECK(sums[LONG - 1] == size * (LONG - 1));
    }
    free(values);
    free(sums);
    free(message);
}

// A claimed message is hidden from other receives, and receiving it completes a synchronous send.
void matched_probes(void) {
    const int counts[] = {0, 1, LONG};
    for (int i = 0; i < 3; i++) {
        int count = counts[i], *values = pattern(count, rank), other = 5;
        if (rank == 1) {
            MPI_Request request;
            MPI_Issend(values, count, MPI_INT, 0, 1, WORLD, &request);
            MPI_Send(&other, 1, MPI_INT, 0, 1, WORLD);
            MPI_Wait(&request, IGNORE);
        } else if (rank == 0) {
            MPI_Message message;
            MPI_Status status;
            MPI_Mprobe(MPI_ANY_SOURCE, 1, WORLD, &message, &status);
            CHECK(status.MPI_SOURCE == 1 && count_of(&status, MPI_INT) == count);
            other = 0;
            MPI_Recv(&other, 1, MPI_INT, 1, 1, WORLD, IGNORE);
            MPI_Mrecv(values, count, MPI_INT, &message, &status);
            CHECK(other == 5 && message == MPI_MESSAGE_NULL && status.MPI_TAG == 1);
            CHECK(has_pattern(values, count, 1));
        }
        free(values);
    }
}

// The largest tag works, and a wildcard does not take a collective's messages.
void tags(void) {
    int *largest, found, value = -1;
    MPI_Request request;
    MPI_Status status;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &largest, &found);
    CHECK(found && *largest == INT32_MAX);
    MPI_Irecv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &request);
    MPI_Allreduce(MPI_IN_PLACE, &found, 1, MPI_INT, MPI_SUM, WORLD);
    MPI_Send(&rank, 1, MPI_INT, (rank + 1) % size, *largest, WORLD);
    MPI_Wait(&request, &status);
    CHECK(status.MPI_TAG == *largest && value == (rank + size - 1) % size);
}
