//! The buffers that a request can own.
//!
//! The traits are sealed for two reasons. Each type's elements stay in place when it moves or is
//! forgotten. And its destructor runs no user's code, so the engine may drop it at any time.

use std::any::{Any, type_name};
use std::mem::MaybeUninit;
use std::sync::Arc;

use bytemuck::Pod;

use crate::buffer::{Growable, Sink};
use crate::{Error, ErrorKind, Result, Status};

/// What a [`Request`](crate::Request) can send from: a `Vec<T>`, `Box<[T]>`, `Arc<[T]>`,
/// `&'static [T]` or `&'static [T; N]` of [`Pod`] elements. This trait is sealed.
///
/// A request can be forgotten, so it cannot borrow. Use a [`scope`](crate::Channel::scope) for that.
///
/// ```compile_fail,E0597
/// # fn f(world: ofi_mtl::Channel) {
/// let data = vec![1u8, 2];
/// std::mem::forget(world.isend(0, 7, &data[..]));
/// # }
/// ```
#[diagnostic::on_unimplemented(
    note = "a request owns its buffer: pass a `Vec`, or borrow in `Channel::scope`"
)]
pub trait Buffer: Readable + 'static {}

/// What a [`Request`](crate::Request) can receive into: a `Vec<T>` or `Box<[T]>` of [`Pod`]
/// elements. Its length is the room on offer, and does not change. This trait is sealed.
#[diagnostic::on_unimplemented(
    note = "a request owns its buffer: pass a `Vec`, or borrow in `Channel::scope`"
)]
pub trait BufferMut: Buffer + Writable {}

pub trait Readable {
    fn lent_bytes(&self) -> &[u8];
}

pub trait Writable {
    fn lent_bytes_mut(&mut self) -> &mut [u8];
}

macro_rules! buffers {
    ($([$($generics:tt)*] $buffer:ty),*) => {$(
        impl<T: Pod, $($generics)*> Buffer for $buffer {}

        impl<T: Pod, $($generics)*> Readable for $buffer {
            #[inline]
            fn lent_bytes(&self) -> &[u8] {
                bytemuck::cast_slice(&self[..])
            }
        }
    )*};
}
buffers!([] Vec<T>, [] Box<[T]>, [] Arc<[T]>, [] &'static [T], [const N: usize] &'static [T; N]);

macro_rules! mutable_buffers {
    ($($buffer:ty),*) => {$(
        impl<T: Pod> BufferMut for $buffer {}

        impl<T: Pod> Writable for $buffer {
            #[inline]
            fn lent_bytes_mut(&mut self) -> &mut [u8] {
                bytemuck::cast_slice_mut(&mut self[..])
            }
        }
    )*};
}
mutable_buffers!(Vec<T>, Box<[T]>);

/// A buffer that the engine has pointers into. Moving a bare `Box` would claim that there are none.
pub(super) struct Lent<B: Buffer>(MaybeUninit<B>);

// SAFETY: every `Buffer` is a pointer to plain bytes that any thread may read or free.
unsafe impl<B: Buffer> Send for Lent<B> {}

impl<B: Buffer> Lent<B> {
    #[inline]
    pub(super) fn new(buffer: B) -> Self {
        Self(MaybeUninit::new(buffer))
    }

    /// For the moment before the engine gets its pointer.
    #[inline]
    pub(super) fn get(&mut self) -> &mut B {
        // SAFETY: it is initialised from `new` until `self` is gone.
        unsafe { self.0.assume_init_mut() }
    }

    #[inline]
    pub(super) fn into_inner(self) -> B {
        // SAFETY: it is initialised, and `drop` will not run.
        unsafe { std::mem::ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<B: Buffer> Drop for Lent<B> {
    fn drop(&mut self) {
        // SAFETY: it is initialised, and not used again.
        unsafe { self.0.assume_init_drop() }
    }
}

/// A vector that is sized once its message is known.
pub(super) struct Room<T> {
    values: Vec<T>,
    limit: usize,
}

// SAFETY: the elements are plain bytes.
unsafe impl<T: Pod> Send for Room<T> {}

impl<T: Pod> Room<T> {
    pub(super) fn new(limit: usize) -> Self {
        Self { values: Vec::new(), limit }
    }

    pub(super) fn limit(&self) -> usize {
        self.limit
    }

    pub(super) fn count(status: Status) -> Result<usize> {
        status.count::<T>().ok_or_else(|| {
            let (bytes, rank, element) = (status.bytes(), status.source(), type_name::<T>());
            let text = format!(
                "a message of {bytes} bytes from rank {rank} is no whole number of `{element}`; \
                 receive it as the type that was sent, or as `u8`"
            );
            Error::new(ErrorKind::InvalidArgument, text).with_status(status)
        })
    }

    /// `result` is that of the finished receive into this room. On failure the vector is empty.
    pub(super) fn into_outcome(mut self, result: Result<Status>) -> (Result<Status>, Vec<T>) {
        match result.and_then(|status| Ok((status, Self::count(status)?))) {
            Ok((status, count)) => {
                // SAFETY: the engine reports success only once it has written that many bytes.
                unsafe { self.values.set_len(count.min(self.values.capacity())) };
                (Ok(status), self.values)
            }
            Err(error) => (Err(error), Vec::new()),
        }
    }

    /// The outcome of a growing receive, given the room that the engine handed back.
    pub(super) fn unpack(
        room: Option<Box<dyn Growable>>,
        result: Result<Status>,
    ) -> (Result<Status>, Vec<T>) {
        let room = room.and_then(|room| (room as Box<dyn Any>).downcast::<Self>().ok());
        let room = room.map_or_else(|| Self::new(0), |room| *room);
        let result = result.map_err(|error| match error.status() {
            Some(status) if error.kind() == ErrorKind::Truncated => room.refusal(status),
            _ => error,
        });
        room.into_outcome(result)
    }

    #[cold]
    fn refusal(&self, status: Status) -> Error {
        let (bytes, rank, limit) = (status.bytes(), status.source(), self.limit);
        let text = format!(
            "a message of {bytes} bytes from rank {rank} was discarded, being past the limit of {limit} or \
             the free memory; raise the limit with `with_vec_limit`, or send it in pieces"
        );
        Error::new(ErrorKind::Truncated, text).with_status(status)
    }
}

impl<T: Pod> Growable for Room<T> {
    fn limit(&self) -> usize {
        self.limit
    }

    fn make_room(&mut self, len: usize) -> Sink {
        let size = size_of::<T>();
        if size == 0 || len > self.limit || self.values.try_reserve_exact(len.div_ceil(size)).is_err() {
            return Sink::EMPTY;
        }
        // SAFETY: the vector is empty, has that capacity, and is left alone until `into_outcome`.
        unsafe { Sink::new(self.values.as_mut_ptr().cast(), len) }
    }
}
