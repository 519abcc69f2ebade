#define _GNU_SOURCE
#include "calls.h"

#include <dlfcn.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>

static struct exports library;

char *lf_load(void) {
  void *handle = dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL);
  if (handle == NULL) return strdup(dlerror());
#define RESOLVE(name) \
  if ((*(void **)&library.name = dlsym(handle, #name)) == NULL) return strdup("it lacks " #name)
  RESOLVE(fi_version);
  RESOLVE(fi_strerror);
  RESOLVE(fi_dupinfo);
  RESOLVE(fi_freeinfo);
  RESOLVE(fi_getinfo);
  RESOLVE(fi_fabric);
  return NULL;
}

uint32_t lf_version(void) { return library.fi_version(); }
const char *lf_strerror(int code) { return library.fi_strerror(code); }
struct fi_info *lf_dupinfo(const struct fi_info *info) { return library.fi_dupinfo(info); }
void lf_freeinfo(struct fi_info *info) { library.fi_freeinfo(info); }

int lf_getinfo(uint32_t version, const struct fi_info *hints, struct fi_info **found) {
  return library.fi_getinfo(version, NULL, NULL, 0, hints, found);
}

/* These are the ones for which the PSM libraries print a backtrace and exit. */
static const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGABRT, SIGINT, SIGTERM};
enum { SIGNALS = sizeof signals / sizeof *signals };
static struct sigaction saved[SIGNALS];

void lf_save_signals(void) {
  for (int i = 0; i < SIGNALS; i++) sigaction(signals[i], NULL, &saved[i]);
}

void lf_restore_signals(void) {
  for (int i = 0; i < SIGNALS; i++) sigaction(signals[i], &saved[i], NULL);
}

int lf_close(void *object) {
  struct fid *fid = object;
  return fid->ops->close(fid);
}

/* Prefers a queue for which a thread can sleep. */
static int open_queue(struct lf_objects *o, size_t size) {
  struct fi_cq_attr attr = {.size = size, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD};
  struct fid_cq *cq;
  if (o->domain->ops->cq_open(o->domain, &attr, &cq, NULL) == 0) {
    if (cq->fid.ops->control(&cq->fid, FI_GETWAIT, &o->wait_fd) != 0) o->wait_fd = -1;
    o->cq = cq;
    return 0;
  }
  attr.wait_obj = FI_WAIT_NONE;
  int result = o->domain->ops->cq_open(o->domain, &attr, &cq, NULL);
  if (result == 0) o->cq = cq;
  return result;
}

int lf_open(struct fi_info *info, size_t peers, size_t completions, struct lf_objects *o,
            const char **step) {
  int result;
  struct lf_objects made; /* A call that fails may leave anything in its output. */
  struct fi_av_attr table = {.type = info->domain_attr->av_type, .count = peers};
  *o = (struct lf_objects){.wait_fd = -1};
#define STEP(name, call) \
  if (*step = name, (result = call) != 0) return result
  STEP("fi_fabric", library.fi_fabric(info->fabric_attr, &made.fabric, NULL));
  o->fabric = made.fabric;
  STEP("fi_domain", o->fabric->ops->domain(o->fabric, info, &made.domain, NULL));
  o->domain = made.domain;
  STEP("fi_av_open", o->domain->ops->av_open(o->domain, &table, &made.av, NULL));
  o->av = made.av;
  STEP("fi_cq_open", open_queue(o, completions));
  STEP("fi_endpoint", o->domain->ops->endpoint(o->domain, info, &made.ep, NULL));
  o->ep = made.ep;
  struct fid *ep = &o->ep->fid;
  STEP("fi_ep_bind", ep->ops->bind(ep, &o->av->fid, 0));
  STEP("fi_ep_bind", ep->ops->bind(ep, &o->cq->fid, FI_SEND | FI_RECV));
  STEP("fi_enable", ep->ops->control(ep, FI_ENABLE, NULL));
  return 0;
}

int lf_getname(struct fid_ep *ep, void *name, size_t *size) {
  return ep->cm->getname(&ep->fid, name, size);
}

int lf_insert(struct fid_av *av, const void *name, uint64_t *address) {
  int inserted = av->ops->insert(av, name, 1, address, 0, NULL);
  return inserted == 1 ? 0 : inserted < 0 ? inserted : -FI_EINVAL;
}

int lf_register(struct fid_domain *domain, struct fid_ep *ep, void *memory, size_t size,
                uint64_t access, uint64_t key, struct fid_mr **mr) {
  struct fid_mr *made;
  int result = domain->mr->reg(&domain->fid, memory, size, access, 0, key, 0, &made, NULL);
  if (result != 0) return result;
  *mr = made;
  if (ep == NULL) return 0;
  result = made->fid.ops->bind(&made->fid, &ep->fid, 0);
  return result != 0 ? result : made->fid.ops->control(&made->fid, FI_ENABLE, NULL);
}

void *lf_map_again(void *memory, size_t size) { return mremap(memory, 0, size, MREMAP_MAYMOVE); }

ssize_t lf_send(struct fid_ep *ep, uint64_t to, void *data, size_t size, void *descriptor,
                uintptr_t more, size_t more_size, void *context) {
  if (more_size == 0) return ep->tagged->send(ep, data, size, descriptor, to, 0, context);
  struct iovec parts[] = {{data, size}, {(void *)more, more_size}};
  return ep->tagged->sendv(ep, parts, NULL, 2, to, 0, context);
}

ssize_t lf_receive(struct fid_ep *ep, uint64_t any_tag, void *data, size_t size, void *descriptor,
                   void *context) {
  return ep->tagged->recv(ep, data, size, descriptor, FI_ADDR_UNSPEC, 0, any_tag, context);
}

ssize_t lf_access(struct fid_ep *ep, bool to_peer, uint64_t peer, uint64_t address, uint64_t key,
                  void *data, size_t size, void *descriptor, void *context) {
  struct iovec local = {data, size};
  struct fi_rma_iov remote = {address, size, key};
  struct fi_msg_rma message = {&local, &descriptor, 1, peer, &remote, 1, context, {0}};
  if (!to_peer) return ep->rma->readmsg(ep, &message, FI_COMPLETION);
  return ep->rma->writemsg(ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE);
}

ssize_t lf_poll(struct fid_cq *cq, struct fi_cq_msg_entry *entries, size_t room, int *error) {
  *error = 0;
  ssize_t n = cq->ops->read(cq, entries, room);
  if (n == -FI_EAVAIL) {
    struct fi_cq_err_entry failed = {0};
    if ((n = cq->ops->readerr(cq, &failed, 0)) > 0) {
      entries[0] = (struct fi_cq_msg_entry){.op_context = failed.op_context};
      *error = failed.err != 0 ? failed.err : FI_EINVAL;
    }
  }
  return n == -FI_EAGAIN || n == -FI_EINTR ? 0 : n;
}

int lf_trywait(struct fid_fabric *fabric, struct fid_cq *cq) {
  struct fid *queue = &cq->fid;
  return fabric->ops->trywait(fabric, &queue, 1);
}
