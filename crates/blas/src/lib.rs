//! The Fortran BLAS interface over the stream API, so that Netlib's testers can check it.
//!
//! Each routine copies its operands to the default device, makes one call, and copies its results
//! back. As in any BLAS, the caller's arrays must be as large as its sizes say.
#![cfg(unix)]
#![allow(clippy::too_many_arguments, reason = "the signatures are Netlib's")]

/// Exports `generic::<T>` under each name. Fortran passes every argument by reference.
macro_rules! export {
    ($($generic:ident $parameters:tt { $($name:literal: $type:ty;)+ })+) => {
        $($(export!(@one $generic $parameters $name $type);)+)+
    };
    (@one $generic:ident ($($parameter:ident: $kind:ty),* $(; $result:ty)?) $name:literal $type:ty) => {
        const _: () = {
            type T = $type;
            #[allow(dead_code, reason = "only some signatures have real numbers")]
            type R = <T as millstream::Number>::Real;
            #[unsafe(export_name = concat!($name, "_"))]
            extern "C" fn routine($($parameter: $kind),*) $(-> $result)? {
                $generic::<T>($name, $($parameter),*).unwrap_or_else(|error| $crate::arguments::report($name, error))
            }
        };
    };
}

mod arguments;
mod level1;
mod level2;
mod level3;
