#!/usr/bin/env bash
# in_bochs.sh KERNEL PROGRAM [ARGUMENT...] runs a program on an emulated Tiger Lake, which has AVX-512
# with VNNI. QEMU has neither. KERNEL is a Linux image with a serial console, such as Debian's. It
# needs Debian's bochs, bochs-term, seabios, vgabios, busybox-static, isolinux, syslinux-common,
# xorriso and cpio.
set -euo pipefail
kernel=$(realpath "$1")
program=$(realpath "$2")
shift 2
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

mkdir root disc
cp /bin/busybox root/
strip -o root/program "$program"
ldd "$program" | grep -o '/\S*' | xargs cp -L --parents -t root
cat > root/init << END
#!/busybox sh
/busybox mkdir /proc && /busybox mount -t proc proc /proc
/busybox grep -ow avx512_vnni /proc/cpuinfo && /program $(printf '%q ' "$@")
echo "exit status \$?"
/busybox sleep 1
/busybox poweroff -f
END
chmod +x root/init
(cd root && find . | cpio --quiet -o -H newc) > disc/initrd
cp "$kernel" disc/linux
cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 disc/
# Bochs gives sizes for the compact form of saved registers that Linux rejects, and AVX with them.
echo "default linux initrd=initrd console=ttyS0 quiet mitigations=off clearcpuid=xsaves,xsavec,pku,fsrm" \
    > disc/isolinux.cfg
xorriso -as mkisofs -quiet -o disc.iso -b isolinux.bin -no-emul-boot -boot-info-table disc 2> /dev/null

cat > settings << END
cpu: model=tigerlake, ips=200000000
romimage: file=/usr/share/seabios/bios.bin
megs: 512
ata0-master: type=cdrom, path=disc.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
display_library: term
sound: driver=dummy
log: log
panic: action=fatal
END
# Debian's build starts in its debugger, and its display wants a terminal.
echo continue > commands
TERM=vt100 script -qec "bochs -q -f settings -rc commands" /dev/null < /dev/null > screen || true
cat console || tail log screen
grep -q "^exit status 0" console
