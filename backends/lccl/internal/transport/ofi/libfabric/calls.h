/* Calls through libfabric's tables of functions, which Go cannot make. A result below 0 is one of
 * libfabric's error numbers, negated. */
#ifndef LCCL_LIBFABRIC_CALLS_H
#define LCCL_LIBFABRIC_CALLS_H

#include <stdbool.h>

#include "abi.h"

/* Opens the library for good. Returns NULL, or why it cannot, which the caller frees. */
char *lf_load(void);
uint32_t lf_version(void);
const char *lf_strerror(int code);
struct fi_info *lf_dupinfo(const struct fi_info *info);
void lf_freeinfo(struct fi_info *info);
int lf_getinfo(uint32_t version, const struct fi_info *hints, struct fi_info **found);

/* Loading and the first lf_getinfo run providers' code, some of which takes over signals. */
void lf_save_signals(void);
void lf_restore_signals(void);

struct lf_objects {
  struct fid_fabric *fabric;
  struct fid_domain *domain;
  struct fid_av *av;
  struct fid_cq *cq;
  struct fid_ep *ep;
  int wait_fd; /* -1 if the provider has none */
};

/* Fills in o, as far as it gets. After an error, *step names the call that failed. */
int lf_open(struct fi_info *info, size_t peers, size_t completions, struct lf_objects *o,
            const char **step);
int lf_close(void *object);
int lf_getname(struct fid_ep *ep, void *name, size_t *size);
int lf_insert(struct fid_av *av, const void *name, uint64_t *address);
/* Binds the registration to ep, unless that is NULL. After an error, *mr may have to be closed. */
int lf_register(struct fid_domain *domain, struct fid_ep *ep, void *memory, size_t size,
                uint64_t access, uint64_t key, struct fid_mr **mr);
/* Maps the pages of a shared mapping a second time. It returns as mmap does. */
void *lf_map_again(void *memory, size_t size);

/* Sends data, followed by the bytes at more if more_size is not 0. */
ssize_t lf_send(struct fid_ep *ep, uint64_t to, void *data, size_t size, void *descriptor,
                uintptr_t more, size_t more_size, void *context);
ssize_t lf_receive(struct fid_ep *ep, uint64_t any_tag, void *data, size_t size, void *descriptor,
                   void *context);
ssize_t lf_access(struct fid_ep *ep, bool to_peer, uint64_t peer, uint64_t address, uint64_t key,
                  void *data, size_t size, void *descriptor, void *context);
/* Returns how many entries it has filled. If *error is set, there is one, and it has failed. */
ssize_t lf_poll(struct fid_cq *cq, struct fi_cq_msg_entry *entries, size_t room, int *error);
int lf_trywait(struct fid_fabric *fabric, struct fid_cq *cq);

#endif
