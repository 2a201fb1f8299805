//! Purine's errors as Python's ordinary exceptions.

use std::cell::RefCell;

use purine::{Error, ErrorKind, Setting};
use pyo3::{
    exceptions::{
        PyFileNotFoundError, PyFloatingPointError, PyMemoryError, PyRuntimeError, PyValueError,
    },
    prelude::*,
};

/// A setting is the keyword of its own name, with a few exceptions. Some have no keyword.
pub fn keyword(setting: &Setting) -> Option<String> {
    let name = match setting.name() {
        "data_on_rank_0" | "gpus_as_cpus" | "mirror" => return None,
        "image_size" => return Some("Dataset.resized".into()),
        "gpus" => return Some("devices=\"gpu\"".into()),
        "wire" => "wire_dtype",
        name => name,
    };
    Some(match setting {
        Setting::Named(_) => format!("{name}="),
        Setting::Switch(_, true) => format!("{name}=True"),
        Setting::Switch(_, false) => format!("{name}=False"),
        Setting::Value(_, value) if value.parse::<usize>().is_ok() => format!("{name}={value}"),
        Setting::Value(_, value) => format!("{name}=\"{value}\""),
    })
}

thread_local! {
    /// What a function of the user's last raised on this thread, and the cause that stands for it.
    static RAISED: RefCell<Option<(String, PyErr)>> = const { RefCell::new(None) };
}

/// Calls a function of the user's from within the library. If the library fails by its exception,
/// that is what the caller gets. Other ranks hear its text.
pub fn calling_python<T>(call: impl FnOnce(Python) -> PyResult<T>) -> purine::Result<T> {
    let result = Python::try_attach(|py| {
        call(py).map_err(|raised| {
            let cause = raised.to_string();
            RAISED.set(Some((cause.clone(), raised)));
            Error::failed(cause)
        })
    });
    result.unwrap_or_else(|| Err(Error::failed("the interpreter is ending")))
}

pub fn exception(error: Error) -> PyErr {
    if let Some((_, raised)) = RAISED.take().filter(|(cause, _)| cause == error.cause()) {
        return raised;
    }
    let message = error.spelled(keyword);
    match error.kind() {
        ErrorKind::Input if error.is_not_found() => PyFileNotFoundError::new_err(message),
        ErrorKind::Input => PyValueError::new_err(message),
        ErrorKind::Memory => PyMemoryError::new_err(message),
        ErrorKind::Diverged => PyFloatingPointError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}

pub trait Raise<T> {
    fn raise(self) -> PyResult<T>;
}

impl<T> Raise<T> for purine::Result<T> {
    fn raise(self) -> PyResult<T> {
        self.map_err(exception)
    }
}

/// Does something while other Python threads run.
pub fn detached<T: Send>(
    py: Python,
    work: impl FnOnce() -> purine::Result<T> + Send,
) -> PyResult<T> {
    py.detach(work).raise()
}
