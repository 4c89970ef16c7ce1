// Derived datatypes, and messages that are too long or very long.

#include "rules.h"

static MPI_Datatype every(int stride, int count) {
    MPI_Datatype type;
    MPI_Type_vector(count, 1, stride, MPI_INT, &type);
    MPI_Type_commit(&type);
    return type;
}

// The two sides' layouts differ, the message may be shorter than the receive, and gaps stay as they were.
void datatypes(void) {
    const int counts[] = {0, 1, 100, LONG - 1};
    int *out = pattern(2 * LONG, 0), *in = pattern(3 * LONG, 0);
    for (int variant = 0; variant < 8; variant++) {
        int count = counts[variant % 4], shift = variant / 4, elements;
        MPI_Datatype sent = every(2, count), received = every(3, LONG);
        MPI_Request request;
        MPI_Status status;
        memset(in, -1, 3 * LONG * sizeof(int));
        MPI_Irecv(in, 1, received, (rank + size - shift) % size, 0, WORLD, &request);
        MPI_Send(out, 1, sent, (rank + shift) % size, 0, WORLD);
        MPI_Wait(&request, &status);
        MPI_Get_elements(&status, received, &elements);
        CHECK(elements == count);
        for (int i = 0; i < 3 * LONG; i++) CHECK(in[i] == (i % 3 == 0 && i / 3 < count ? i / 3 * 2 : -1));
        MPI_Type_free(&sent);
        MPI_Type_free(&received);
    }
    free(out);
    free(in);
}

// It is an error that writes nothing past the buffer, and harms no later message.
void truncation(void) {
    const int counts[] = {10, LONG};
    int *values = pattern(LONG, rank);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int i = 0; rank == 1 && i < 4; i++)
        CHECK(MPI_Send(values, counts[i / 2], MPI_INT, 0, i, WORLD) == MPI_SUCCESS);
    for (int i = 0; rank == 0 && i < 4; i++) {
        int room = i % 2 ? counts[i / 2] : counts[i / 2] / 2;
        MPI_Status status;
        memset(values, 0, LONG * sizeof(int));
        int code = MPI_Recv(values, room, MPI_INT, 1, MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_SOURCE == 1 && status.MPI_TAG == i);
        if (i % 2) CHECK(code == MPI_SUCCESS && has_pattern(values, room, 1));
        else CHECK(class_of(code) == MPI_ERR_TRUNCATE && values[room] == 0);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    free(values);
}

// A message of more than 2 GiB.
void huge(void) {
    enum { COUNT = (1 << 29) + 1000 };
    if (rank > 1) return;
    int *values = rank == 1 ? pattern(COUNT, 1) : malloc(sizeof(int) * COUNT);
    MPI_Status status;
    if (rank == 1) {
        MPI_Send(values, COUNT, MPI_INT, 0, 0, WORLD);
    } else {
        MPI_Probe(1, 0, WORLD, &status);
        CHECK(count_of(&status, MPI_INT) == COUNT);
        MPI_Recv(values, COUNT, MPI_INT, 1, 0, WORLD, &status);
        CHECK(count_of(&status, MPI_INT) == COUNT && has_pattern(values, COUNT, 1));
    }
    free(values);
}
