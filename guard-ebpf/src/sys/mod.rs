//! Kernel memory and helpers: the only unsafe code in the crate.
//!
//! The verifier checks every access made here before the programs may run.

#![allow(unsafe_code)]

pub mod net;

use core::ffi::c_void;
use core::intrinsics::{AtomicOrdering, atomic_cxchg, atomic_xadd};
use core::mem::MaybeUninit;
use core::ptr;
use core::sync::atomic::AtomicU64;

use aya_ebpf::bindings::{
    BPF_F_NO_PREALLOC, BPF_LOCAL_STORAGE_GET_F_CREATE, BPF_NOEXIST, bpf_map_type,
};
use aya_ebpf::btf_maps::{Array, HashOfMaps, RingBuf};
use aya_ebpf::helpers::generated as helper;
use guard_common::patches::Span;
use guard_common::{Field, Hold, Layout};

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Filled in by the loader.
#[unsafe(no_mangle)]
static LAYOUT: Layout = Layout::EMPTY;

/// Zero while `SIGNAL_OWNERS` is known to be empty, which spares every closing of a file on the
/// host a look-up. The loader sets it where that map was an earlier release's. Nothing clears it.
#[unsafe(no_mangle)]
#[unsafe(link_section = ".data")]
static MAY_HAVE_SIGNAL_OWNERS: AtomicU64 = AtomicU64::new(0);

#[inline(always)]
pub fn may_have_signal_owners() -> bool {
    // SAFETY: the pointer is a static's. Volatile, as the loader and other programs write it.
    unsafe { MAY_HAVE_SIGNAL_OWNERS.as_ptr().read_volatile() != 0 }
}

#[inline(always)]
pub fn expect_signal_owners() {
    // SAFETY: as above. Every writer stores the same aligned word.
    unsafe { MAY_HAVE_SIGNAL_OWNERS.as_ptr().write_volatile(1) }
}

#[inline(always)]
fn layout(part: &u32) -> u64 {
    // SAFETY: a reference is valid to read. Volatile, as the compiler sees only zeroes.
    u64::from(unsafe { ptr::read_volatile(part) })
}

#[inline(always)]
pub fn offset(field: Field) -> u64 {
    layout(&LAYOUT.offsets[field as usize])
}

#[inline(always)]
pub fn secure_exec_bit() -> u64 {
    layout(&LAYOUT.secure_exec_bit)
}

#[inline(always)]
pub fn owner_file_offset() -> u64 {
    layout(&LAYOUT.owner_file)
}

#[inline(always)]
pub fn task_io_uring_offset() -> u64 {
    layout(&LAYOUT.task_io_uring)
}

/// Integers and addresses, for which any bits are a value.
pub trait Plain: Copy + Default {}
impl Plain for u8 {}
impl Plain for u16 {}
impl Plain for u32 {}
impl Plain for u64 {}
impl Plain for Address {}
impl Plain for Span {}
impl Plain for Hold {}

/// A place in kernel memory.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Address(pub u64);

impl Address {
    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    #[inline(always)]
    pub fn plus(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    #[inline(always)]
    pub fn minus(self, bytes: u64) -> Self {
        Self(self.0.wrapping_sub(bytes))
    }

    /// What lies here, or zero where nothing does.
    #[inline(always)]
    pub fn read<T: Plain>(self) -> T {
        let mut value = T::default();
        let size = size_of::<T>() as u32;
        // SAFETY: the helper writes `size` bytes, and survives any source address.
        unsafe { helper::bpf_probe_read_kernel((&raw mut value).cast(), size, self.0 as _) };
        value
    }

    #[inline(always)]
    pub fn field<T: Plain>(self, field: Field) -> T {
        self.plus(offset(field)).read()
    }

    /// As [`Self::field`], but faster, and a pointer keeps its type for the verifier.
    /// That refuses the program unless this address has a type itself.
    #[inline(always)]
    pub fn typed_field<T: Plain>(self, field: Field) -> T {
        // SAFETY: the verifier proves that the kernel's type has such a field, and the
        // kernel turns a fault on this load into zero.
        unsafe { ptr::read_volatile(self.plus(offset(field)).0 as *const T) }
    }

    /// Copies the start of the string that lies here. Gives the length of the copy, with its NUL.
    #[inline(always)]
    pub fn read_text<T: Plain, const N: usize>(self, text: &mut [T; N]) -> u32 {
        let (to, size) = (text.as_mut_ptr().cast(), size_of_val(text) as u32);
        // SAFETY: the helper writes at most `size` bytes, and survives any source address.
        unsafe { helper::bpf_probe_read_kernel_str(to, size, self.0 as _) }.max(0) as u32
    }

    /// The same address as a plain number, for arithmetic that its type would forbid.
    #[inline(always)]
    pub fn untyped(mut self) -> Self {
        hide(&mut self);
        self
    }
}

/// Makes the verifier forget all that it knows of `value`, which must hold no pointer that is
/// still to be followed.
///
/// Linux 6.1 follows one turn of [`repeat`], and deletes the code that only later turns reach.
#[inline(always)]
pub fn hide<T>(value: &mut T) {
    let place = ptr::from_mut(value).cast();
    // SAFETY: the helper copies the value onto itself.
    unsafe { helper::bpf_probe_read_kernel(place, size_of::<T>() as u32, place) };
}

/// # Safety
///
/// Any bits must be a value of the type.
pub unsafe trait AnyBits {}

// SAFETY: it holds only integers.
unsafe impl AnyBits for guard_common::sandbox::PathDenial {}
// SAFETY: it holds only integers.
unsafe impl<const N: usize> AnyBits for guard_common::patches::Report<N> {}

/// A slot of the ring buffer, with whatever an earlier record left in it.
#[inline(always)]
pub fn as_found<T: AnyBits>(slot: &mut MaybeUninit<T>) -> &mut T {
    // SAFETY: the kernel's memory is initialised, and any bits are a value of such a type.
    unsafe { slot.assume_init_mut() }
}

/// How many bytes of `ring` wait to be read.
#[inline(always)]
pub fn waiting<T, const SIZE: usize>(ring: &RingBuf<T, SIZE>) -> u64 {
    // SAFETY: the argument is a ring buffer's definition.
    unsafe { helper::bpf_ringbuf_query(ptr::from_ref(ring).cast_mut().cast(), 0) }
}

#[derive(Clone, Copy)]
pub enum Memory {
    Kernel,
    /// The current task's.
    User,
}

impl Memory {
    /// Copies as many of the `length` bytes at `from` as fit. Gives their number, or 0 on a fault.
    #[inline(always)]
    pub fn copy<const N: usize>(self, from: Address, length: u64, to: &mut [u8; N]) -> u64 {
        const { assert!(N.is_power_of_two()) };
        // The verifier needs the bound on the very register that the helper gets.
        let mut last = length.clamp(1, N as u64) - 1;
        hide(&mut last);
        let (size, to) = ((last & (N as u64 - 1)) as u32 + 1, to.as_mut_ptr().cast());
        // SAFETY: the helpers write at most N bytes, and survive any source address.
        let fault = unsafe {
            match self {
                Self::Kernel => helper::bpf_probe_read_kernel(to, size, from.0 as _),
                Self::User => helper::bpf_probe_read_user(to, size, from.0 as _),
            }
        };
        if fault == 0 { size.into() } else { 0 }
    }
}

/// Copies the start of a string in the caller's memory.
#[inline(always)]
pub fn read_user_text<const N: usize>(address: u64, text: &mut [u8; N]) {
    // SAFETY: the helper writes at most N bytes, and survives any source address.
    unsafe { helper::bpf_probe_read_user_str(text.as_mut_ptr().cast(), N as u32, address as _) };
}

#[inline(always)]
pub fn current_task() -> Address {
    // SAFETY: the helper takes nothing and cannot fail.
    Address(unsafe { helper::bpf_get_current_task_btf() } as u64)
}

/// The registers with which the current task entered the kernel.
#[inline(always)]
pub fn current_registers() -> Address {
    // SAFETY: the argument is a task that the verifier knows as one.
    Address(unsafe { helper::bpf_task_pt_regs(current_task().0 as _) } as u64)
}

/// 0 where the current task's cgroup lies less deep.
#[inline(always)]
pub fn current_cgroup_at(level: u32) -> u64 {
    // SAFETY: the helper takes any level.
    unsafe { helper::bpf_get_current_ancestor_cgroup_id(level as i32) }
}

/// The boot clock, which counts time spent suspended.
#[inline(always)]
pub fn now_ns() -> u64 {
    // SAFETY: the helper takes nothing and cannot fail.
    unsafe { helper::bpf_ktime_get_boot_ns() }
}

/// Work that is repeated more often than the verifier could follow turn by turn.
pub trait Walk {
    /// False to stop.
    fn step(&mut self) -> bool;
}

#[inline(always)]
pub fn repeat<W: Walk>(walk: &mut W, most: u32) {
    extern "C" fn turn<W: Walk>(_: u32, walk: &mut W) -> u64 {
        u64::from(!walk.step())
    }
    let (turn, walk) = (turn::<W> as *mut c_void, ptr::from_mut(walk).cast());
    // SAFETY: the helper passes `walk` to `turn` alone, and only until it returns.
    unsafe { helper::bpf_loop(most, turn, walk, 0) };
}

/// A map's value, which other CPUs and the daemon may use at the same time.
#[derive(Clone, Copy)]
pub struct Shared<T>(*mut T);

impl<T: Copy> Shared<T> {
    #[inline(always)]
    fn new(value: *mut c_void) -> Option<Self> {
        (!value.is_null()).then_some(Self(value.cast()))
    }

    #[inline(always)]
    pub fn get(self) -> T {
        // SAFETY: RCU keeps a map's value allocated until the program returns.
        unsafe { self.0.read() }
    }

    #[inline(always)]
    pub fn set(self, value: T) {
        // SAFETY: as for `get`.
        unsafe { self.0.write(value) }
    }

    /// The `U` at byte `at` of the value.
    #[inline(always)]
    pub fn part<U: Plain>(self, at: usize) -> Shared<U> {
        Shared(self.0.wrapping_byte_add(at).cast())
    }

    /// Copies kernel memory into the `N` bytes at `at`. Only for the current thread's own storage.
    #[inline(always)]
    pub fn copy_into<const N: usize>(self, at: usize, from: Address, length: u64) {
        // SAFETY: as for `get`; the verifier checks the bounds, and no other thread uses the value.
        let to = unsafe { &mut *self.0.wrapping_byte_add(at).cast::<[u8; N]>() };
        Memory::Kernel.copy(from, length, to);
    }
}

impl Shared<u64> {
    #[inline(always)]
    pub fn increment(self) {
        // SAFETY: as for `get`; the verifier checks the alignment.
        unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(self.0, 1) };
    }

    /// Stores `new` unless another CPU has replaced `old`.
    #[inline(always)]
    pub fn replace_if(self, old: u64, new: u64) -> bool {
        const ORDER: AtomicOrdering = AtomicOrdering::SeqCst;
        // SAFETY: as for `increment`.
        unsafe { atomic_cxchg::<u64, ORDER, ORDER>(self.0, old, new).1 }
    }
}

/// The one number in the array that `arrays` has under `key`.
#[inline(always)]
pub fn counter<const FLAGS: usize, const MAX: usize>(
    arrays: &HashOfMaps<u64, Array<u64, 1, FLAGS>, MAX>,
    key: u64,
) -> Option<Shared<u64>> {
    // SAFETY: RCU keeps an inner map allocated until the program returns.
    unsafe { arrays.get_value_ptr_mut(&key, &0) }.map(Shared)
}

/// A map's definition as BTF spells it: the array lengths are its parameters.
#[repr(C)]
pub struct Map<K, V, const KIND: usize, const MAX: usize, const FLAGS: usize> {
    r#type: *const [i32; KIND],
    key: *const K,
    value: *const V,
    max_entries: *const [i32; MAX],
    map_flags: *const [i32; FLAGS],
}

// SAFETY: the pointers are null and only describe types; nothing reads through them.
unsafe impl<K, V, const KIND: usize, const MAX: usize, const FLAGS: usize> Sync
    for Map<K, V, KIND, MAX, FLAGS>
{
}

const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;
const HASH: usize = bpf_map_type::BPF_MAP_TYPE_HASH as usize;
const LRU_HASH: usize = bpf_map_type::BPF_MAP_TYPE_LRU_HASH as usize;
const TASK_STORAGE: usize = bpf_map_type::BPF_MAP_TYPE_TASK_STORAGE as usize;
const SOCKET_STORAGE: usize = bpf_map_type::BPF_MAP_TYPE_SK_STORAGE as usize;

pub type Table<K, V, const MAX: usize> = Map<K, V, HASH, MAX, ON_DEMAND>;
/// Forgets its oldest items when full.
pub type Cache<K, V, const MAX: usize> = Map<K, V, LRU_HASH, MAX, 0>;
/// aya has no wrapper for this kind. The daemon's key is a pidfd.
pub type TaskStorage<V> = Map<i32, V, TASK_STORAGE, 0, ON_DEMAND>;
pub type SocketStorage<V> = Map<i32, V, SOCKET_STORAGE, 0, ON_DEMAND>;

impl<K, V: Copy, const KIND: usize, const MAX: usize, const FLAGS: usize>
    Map<K, V, KIND, MAX, FLAGS>
{
    pub const fn new() -> Self {
        Self {
            r#type: ptr::null(),
            key: ptr::null(),
            value: ptr::null(),
            max_entries: ptr::null(),
            map_flags: ptr::null(),
        }
    }

    #[inline(always)]
    fn raw(&self) -> *mut c_void {
        ptr::from_ref(self).cast_mut().cast()
    }

    #[inline(always)]
    pub fn find(&self, key: &K) -> Option<Shared<V>> {
        // SAFETY: the key has the type that the map was declared with.
        Shared::new(unsafe { helper::bpf_map_lookup_elem(self.raw(), ptr::from_ref(key).cast()) })
    }

    /// False where the map is full.
    #[inline(always)]
    pub fn put(&self, key: &K, value: &V) -> bool {
        self.update(key, value, 0)
    }

    #[inline(always)]
    pub fn find_or_put(&self, key: &K, value: &V) -> Option<Shared<V>> {
        self.update(key, value, BPF_NOEXIST.into());
        self.find(key)
    }

    #[inline(always)]
    fn update(&self, key: &K, value: &V, flags: u64) -> bool {
        let (key, value) = (ptr::from_ref(key).cast(), ptr::from_ref(value).cast());
        // SAFETY: key and value have the types that the map was declared with.
        unsafe { helper::bpf_map_update_elem(self.raw(), key, value, flags) == 0 }
    }

    #[inline(always)]
    pub fn remove(&self, key: &K) {
        // SAFETY: the key has the type that the map was declared with.
        unsafe { helper::bpf_map_delete_elem(self.raw(), ptr::from_ref(key).cast()) };
    }
}

/// Most tasks have none at all, and this is far cheaper than a look-up. `task` must have its type.
#[inline(always)]
pub fn has_storage(task: Address) -> bool {
    !task.typed_field::<Address>(Field::TaskStorage).is_null()
}

impl<V: Copy> TaskStorage<V> {
    /// `task` must have its type; see [`Address::typed_field`].
    #[inline(always)]
    pub fn of(&self, task: Address) -> Option<Shared<V>> {
        if !has_storage(task) {
            return None;
        }
        self.lookup(task, 0)
    }

    /// For use after [`Self::of`] gave `None`: where the value lies all the same, or null.
    #[inline(always)]
    pub fn missed(&self, task: Address) -> Address {
        if layout(&LAYOUT.storage_can_miss) == 0 || !has_storage(task) {
            return Address(0);
        }
        search_storage(task, Address(self.raw() as u64))
    }

    /// A copy of the value. Unlike [`Self::of`], it never misses one.
    #[inline(always)]
    pub fn value_of(&self, task: Address) -> Option<V>
    where
        V: Plain,
    {
        if let Some(value) = self.of(task) {
            return Some(value.get());
        }
        let place = self.missed(task);
        (!place.is_null()).then(|| place.read())
    }

    /// A new value is all zero.
    #[inline(always)]
    pub fn of_or_new(&self, task: Address) -> Option<Shared<V>> {
        self.lookup(task, BPF_LOCAL_STORAGE_GET_F_CREATE.into())
    }

    /// False where the kernel has no memory for it.
    #[inline(always)]
    pub fn store(&self, task: Address, value: V) -> bool {
        self.of_or_new(task).map(|slot| slot.set(value)).is_some()
    }

    #[inline(always)]
    fn lookup(&self, task: Address, flags: u64) -> Option<Shared<V>> {
        // SAFETY: the verifier proves that `task` is one, and the helper takes a null first value.
        Shared::new(unsafe {
            helper::bpf_task_storage_get(self.raw(), task.0 as _, ptr::null_mut(), flags)
        })
    }
}

/// Where the value of `map` lies in the storage of `task`, or null.
///
/// Linux 6.1's helper gives null while a per-CPU lock is held, as it is by any task that was
/// preempted inside the helper. The task's list of values needs only RCU.
#[inline(never)]
fn search_storage(task: Address, map: Address) -> Address {
    /// These programs keep at most five values on a backend. Other programs may add theirs.
    const MAX_VALUES: usize = 12;
    let (map, storage) = (map.untyped(), task.field::<Address>(Field::TaskStorage));
    let mut link: Address = storage.field(Field::StorageList);
    for _ in 0..MAX_VALUES {
        if link.is_null() {
            break;
        }
        let stored = link.minus(offset(Field::StoredLink));
        if stored.field::<Address>(Field::StoredMap) == map {
            return stored.plus(offset(Field::StoredValue));
        }
        link = link.read();
    }
    Address(0)
}
