//! Borrowed tensors.

use std::fmt;
use std::marker::PhantomData;

use attn_spec::DType;

use crate::device::{Owner, OwnerMut};
use crate::geometry::Geometry;
use crate::{Cpu, Device, Element, Result, Untyped};

/// A tensor to read, in the memory of a device of kind `D`. Strides count elements.
///
/// ```
/// use attnsmith::View;
///
/// let data = [0f32; 2 * 3 * 4];
/// let view = View::new(&data, &[2, 3, 4])?.transpose(0, 1)?;
/// assert_eq!((view.shape(), view.strides()), (&[3, 2, 4][..], &[4, 12, 1][..]));
/// assert!(view.restride(1, &[24], &[1]).is_err()); // It would leave the buffer.
/// # Ok::<(), attnsmith::Error>(())
/// ```
pub struct View<'a, D, T = Untyped> {
    pub(crate) geometry: Geometry,
    pub(crate) owner: Owner<'a>,
    marker: PhantomData<fn() -> (D, T)>,
}

/// A tensor to write, in the memory of a device of kind `D`. No two indices share an element.
pub struct ViewMut<'a, D, T = Untyped> {
    pub(crate) geometry: Geometry,
    pub(crate) owner: OwnerMut<'a>,
    marker: PhantomData<fn() -> (D, T)>,
}

/// What reading and writing views share. `$checked` holds the extra rule of the kind.
macro_rules! view_methods {
    ($view:ident, $owner:ident, $checked:expr) => {
        impl<'a, D, T> $view<'a, D, T> {
            pub(crate) fn from_parts(geometry: Geometry, owner: $owner<'a>) -> Self {
                Self { geometry, owner, marker: PhantomData }
            }

            /// The length of each axis.
            pub fn shape(&self) -> &[usize] {
                self.geometry.shape()
            }

            /// The step of each axis, in elements.
            pub fn strides(&self) -> &[usize] {
                self.geometry.strides()
            }

            /// The type of the elements.
            pub fn dtype(&self) -> DType {
                self.geometry.dtype
            }

            /// Another tensor in the same memory, which starts `offset` elements after this one.
            pub fn restride(self, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Self> {
                Ok(Self::from_parts(self.geometry.restride(offset, shape, strides).and_then($checked)?, self.owner))
            }

            /// The same tensor with two axes exchanged.
            pub fn transpose(self, a: usize, b: usize) -> Result<Self> {
                Ok(Self::from_parts(self.geometry.transpose(a, b)?, self.owner))
            }

            /// The same tensor, with its element type known only at run time.
            pub fn untyped(self) -> $view<'a, D> {
                $view::from_parts(self.geometry, self.owner)
            }

            /// The same tensor, if it holds `U`.
            pub fn typed<U: Element>(self) -> Result<$view<'a, D, U>> {
                Ok($view::from_parts(self.geometry.expect(U::DTYPE)?, self.owner))
            }
        }

        impl<D: Device> $view<'_, D> {
            /// A tensor in memory that another library owns.
            ///
            /// # Safety
            /// Everything from `address` to the last element must be allocated on the device that the view is used
            /// with, until the work that uses it has finished. Until then nothing else may write the elements, nor
            /// read them if this is a `ViewMut`. The same goes for the elements of a view made from it by `restride`.
            pub unsafe fn from_raw(address: usize, dtype: DType, shape: &[usize], strides: &[usize]) -> Result<Self> {
                let geometry = Geometry::strided(address, None, dtype, shape, strides).and_then($checked)?;
                Ok(Self::from_parts(geometry, $owner::UNTRACKED))
            }
        }

        impl<D, T> fmt::Debug for $view<'_, D, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({} {:?} by {:?})", stringify!($view), self.dtype(), self.shape(), self.strides())
            }
        }
    };
}

view_methods!(View, Owner, Ok);
view_methods!(ViewMut, OwnerMut, Geometry::writable);

impl<D, T> Clone for View<'_, D, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D, T> Copy for View<'_, D, T> {}

impl<'a, T: Element> View<'a, Cpu, T> {
    /// All of `data`, in row-major order. [`restride`](Self::restride) gives any other arrangement.
    pub fn new(data: &'a [T], shape: &[usize]) -> Result<Self> {
        let geometry = Geometry::contiguous(data.as_ptr().expose_provenance(), data.len(), T::DTYPE, shape)?;
        Ok(Self::from_parts(geometry, Owner::UNTRACKED))
    }
}

impl<'a, T: Element> ViewMut<'a, Cpu, T> {
    /// All of `data`, in row-major order. [`restride`](Self::restride) gives any other arrangement.
    pub fn new(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        let geometry = Geometry::contiguous(data.as_mut_ptr().expose_provenance(), data.len(), T::DTYPE, shape)?;
        Ok(Self::from_parts(geometry, OwnerMut::UNTRACKED))
    }
}

impl<D, T> ViewMut<'_, D, T> {
    /// The same tensor for a shorter time, so that this view can be used again.
    pub fn reborrow(&mut self) -> ViewMut<'_, D, T> {
        ViewMut::from_parts(self.geometry, self.owner.reborrow())
    }
}
