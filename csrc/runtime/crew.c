/* Shares the tasks of consecutive kernels among one OpenMP team. */
#include "call.h"
#include "openmp.h"

/* How many tasks have been taken from one thread's shares, over all the steps so far. */
typedef struct {
    _Alignas(64) atomic_llong taken;
} share;

/* What a team has in common. A step is over when its tasks are done, whoever did them, so a thread
 * that is still waking, or has lost its core, holds nobody up unless it has a task in hand. */
typedef struct {
    call *call;
    int first, end;
    share *shares;
    _Alignas(64) atomic_llong done;
} crew;

/* One thread's part in a step. After a fault, tasks are still counted, but not run. */
typedef struct {
    worker worker;
    int me, team, step, wanted;
    int64_t count; /* of the tasks that it has taken */
    char *pointers[MAX_OPERANDS];
} part;

static void run_task(call *c, part *p, int64_t task) {
    const job *j = &c->binding->jobs[p->step];
    if (!p->count++ && (p->wanted = c->faulty_step < 0 && is_due(c, p->step)))
        locate(c, p->step, p->pointers);
    if (p->wanted) j->kernel->task(j->params, p->pointers, task, &p->worker);
}

/* Each thread works through its own share of a step's tasks, then helps the others. `dealt` has
 * the size of each one's shares of the steps before. */
static void share_out(crew *w, part *p, int64_t tasks, int64_t *dealt) {
    for (int turn = 0; turn < p->team; turn++) {
        const int owner = (p->me + turn) % p->team;
        const int64_t high = ceil_div(tasks * (owner + 1), p->team);
        const int64_t end = dealt[owner] += high - ceil_div(tasks * owner, p->team);
        atomic_llong *taken = &w->shares[owner].taken;
        for (long long next = *taken; next < end;)
            if (atomic_compare_exchange_weak(taken, &next, next + 1))
                run_task(w->call, p, high - (end - next++));
    }
}

/* Before its tasks are counted as done, and so before any thread can begin the next step. */
static void report(call *c, part *p) {
    worker *w = &p->worker;
    int none = -1;
    if (w->alarmed) c->alarm = c->binding->jobs[p->step].alarm;
    if (w->faulted && atomic_compare_exchange_strong(&c->faulty_step, &none, p->step))
        c->index = w->index, c->length = w->length;
    if (is_late(c)) c->pause = p->step + 1;
    w->alarmed = 0;
}

/* The first thread does the steps of one task by itself, and tells the others only at the last. */
static void work(crew *w, int me, int team) {
    call *c = w->call;
    const binding *b = c->binding;
    part p = {{c->arena + b->scratch_offset + me * b->scratch_bytes}, me, team};
    int64_t dealt[team], due = 0;
    memset(dealt, 0, sizeof dealt);
    for (p.step = w->first; p.step < least(w->end, c->pause); p.step++) {
        const job *j = &b->jobs[p.step];
        const int alone = team == 1 || j->tasks <= 1;
        p.count = 0, p.worker.together = j->together && j->tasks <= team;
        if (alone)
            for (int64_t task = 0; !me && task < j->tasks; task++) run_task(c, &p, task);
        else if (!p.worker.together) share_out(w, &p, j->tasks, dealt);
        else if (me < j->tasks) run_task(c, &p, me);
        if (p.count) report(c, &p);
        int is_last = !me;
        if (!alone) {
            due += j->tasks;
            is_last = wait_for(&w->done, p.count, due);
        } else if (team > 1 && p.step + 1 < w->end &&
                   (j[1].tasks > 1 || (!me && c->pause < w->end))) {
            wait_for(&w->done, !me, ++due);
        }
        if (is_last && c->seconds) c->seconds[p.step] = now();
    }
}

void run_kernels(call *c, int first, int end, int team) {
    share shares[team];
    crew w = {c, first, end, shares};
    if (team == 1) {
        work(&w, 0, 1);
        return;
    }
    for (int i = 0; i < team; i++) atomic_init(&shares[i].taken, 0);
    const float_mode mode = get_float_mode();
#pragma omp parallel num_threads(team)
    {
        const float_mode own = swap_float_mode(mode);
        work(&w, omp_get_thread_num(), omp_get_num_threads());
        swap_float_mode(own);
    }
}
