/* Preloaded into an sshd that root runs. Such an sshd wants a user named `sshd` and an empty /var/empty, which
   its package would have made. This gives it `nobody` and the folder EMPTY, so that the machine stays as it is. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
#include <string.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static const char *moved(const char *path) { return strcmp(path, "/var/empty") ? path : EMPTY; }

void *getpwnam(const char *name) { return REAL(getpwnam)(strcmp(name, "sshd") ? name : "nobody"); }
/* Root's password may be locked, and then sshd would refuse the test's key too. */
void *getspnam(const char *name) { return NULL; }
int chroot(const char *path) { return REAL(chroot)(moved(path)); }
int stat(const char *path, void *found) { return REAL(stat)(moved(path), found); }
int __xstat(int version, const char *path, void *found) { return REAL(__xstat)(version, moved(path), found); }
