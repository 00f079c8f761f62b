/* Heat spreads along an insulated rod, of which each rank holds a stretch.  Usage: heat STEPS */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CELLS 16 /* of each rank */

int main(int argc, char **argv)
{
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int left = rank > 0 ? rank - 1 : MPI_PROC_NULL;
    int right = rank < size - 1 ? rank + 1 : MPI_PROC_NULL;
    int steps = argc > 1 ? atoi(argv[1]) : 100;

    /* Rank r starts with r + 1 units in each cell. Cells 0 and CELLS + 1 are copies of its neighbours' edges. */
    double now[CELLS + 2], next[CELLS + 2] = {0};
    for (int i = 1; i <= CELLS; i++)
        now[i] = rank + 1;
    for (int step = 0; step < steps; step++) {
        now[0] = now[1]; /* at an end of the rod these stay, so no heat leaves */
        now[CELLS + 1] = now[CELLS];
        MPI_Sendrecv(&now[1], 1, MPI_DOUBLE, left, 0, &now[CELLS + 1], 1, MPI_DOUBLE, right, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Sendrecv(&now[CELLS], 1, MPI_DOUBLE, right, 1, &now[0], 1, MPI_DOUBLE, left, 1,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 1; i <= CELLS; i++)
            next[i] = now[i] + (now[i - 1] - 2 * now[i] + now[i + 1]) / 4;
        memcpy(now, next, sizeof now);
    }

    double own = 0, total;
    for (int i = 1; i <= CELLS; i++)
        own += now[i];
    MPI_Allreduce(&own, &total, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d of %d holds %.3f of %.3f\n", rank, size, own, total);
    MPI_Finalize();
    return 0;
}
