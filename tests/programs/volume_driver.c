/* Does file operations beneath /v for tests/soak/test_volume_model.py: one for each line of input.
 * It reports each failure on a line, and answers "end" with a line that holds a dot. */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static char *mapping;

static int put(const char *path, int flags, const char *text) {
    int file = open(path, flags, 0644);
    return file < 0 || (*text && write(file, text, strlen(text)) < 0) || close(file) ? -1 : 0;
}

static int unmap(void) {
    int result = mapping ? munmap(mapping, 1) : 0;
    mapping = NULL;
    return result;
}

static int map(const char *path) {
    int file = open(path, O_RDWR);
    unmap();
    mapping = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    /* A page that has been read takes the next store without a fault, on some filesystems. */
    return mapping == MAP_FAILED || !*(volatile char *)mapping || close(file) ? -1 : 0;
}

static int show(const char *path, const struct stat *about, int type, struct FTW *place) {
    char data[4096] = "";
    if (place->level == 0) return 0;
    if (type == FTW_SL && readlink(path, data, sizeof data - 1) < 0) return -1;
    if (type == FTW_F) {
        int file = open(path, O_RDONLY);
        if (read(file, data, sizeof data - 1) < 0 || close(file)) return -1;
    }
    const char *kind = type == FTW_F ? "file" : type == FTW_SL ? "link" : "folder";
    printf("%s %s %d %d %s\n", path + 3, kind, about->st_mode & 07777, about->st_uid, data);
    return 0;
}

static int erase(const char *path, const struct stat *about, int type, struct FTW *place) {
    return remove(path);
}

static int perform(const char *verb, const char *path, const char *word) {
    char other[256];
    snprintf(other, sizeof other, "/v/%s", word);
    if (!strcmp(verb, "write")) return put(path, O_WRONLY | O_CREAT | O_TRUNC, word);
    if (!strcmp(verb, "append")) return put(path, O_WRONLY | O_APPEND, word);
    if (!strcmp(verb, "open")) return put(path, O_RDWR, "");
    if (!strcmp(verb, "truncate")) return truncate(path, atoi(word));
    if (!strcmp(verb, "map")) return map(path);
    if (!strcmp(verb, "store")) return !memcpy(mapping, word, strlen(word));
    if (!strcmp(verb, "unmap")) return unmap();
    if (!strcmp(verb, "chmod")) return chmod(path, atoi(word));
    if (!strcmp(verb, "chown")) return lchown(path, atoi(word), -1);
    if (!strcmp(verb, "mkdir")) return mkdir(path, 0755);
    if (!strcmp(verb, "symlink")) return symlink(word, path);
    if (!strcmp(verb, "link")) return link(path, other);
    if (!strcmp(verb, "rename")) return rename(path, other);
    if (!strcmp(verb, "remove")) return nftw(path, erase, 8, FTW_PHYS | FTW_DEPTH);
    if (!strcmp(verb, "enter")) return chdir("/v");
    if (!strcmp(verb, "leave")) return chdir("/");
    if (!strcmp(verb, "show")) return nftw("/v", show, 8, FTW_PHYS);
    if (!strcmp(verb, "end")) return puts(".") < 0 || fflush(stdout);
    errno = ENOSYS;
    return -1;
}

int main(void) {
    char line[512];
    umask(022);
    while (fgets(line, sizeof line, stdin)) {
        char verb[16], path[256] = "/v/", word[200] = "";
        sscanf(line, "%15s %200s %199s", verb, path + 3, word);
        if (perform(verb, path, word)) printf("failed: %s: %s", strerror(errno), line);
    }
}
