#ifndef LCCL_FILELIMIT_H
#define LCCL_FILELIMIT_H

/* Notes the limit, just before Go's runtime starts. */
void filelimit_save(void);

/* Puts back the limit that was noted, unless someone other than Go has set another. */
void filelimit_restore(void);

#endif /* LCCL_FILELIMIT_H */
